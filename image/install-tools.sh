#!/bin/sh
# Installs the agent CLIs at the versions in versions.env, owned by root, with self-update off.
set -eu
# shellcheck source=image/versions.env
. "$(dirname "$0")/versions.env"

npm install --global --prefix /opt/berth --no-audit --no-fund --cache /tmp/npm-cache \
    "@anthropic-ai/claude-code@$CLAUDE_CODE" "@openai/codex@$CODEX"
# An npm that does not look at the C library installs the musl build too.
rm -rf /tmp/npm-cache /opt/berth/lib/node_modules/@anthropic-ai/claude-code/node_modules/@anthropic-ai/*-musl
# A workspace is seldom a git repository, and `codex exec` has no setting that lets it run outside one.
codex=$(realpath /opt/berth/bin/codex)
rm /opt/berth/bin/codex
cat >/opt/berth/bin/codex <<WRAPPER
#!/bin/sh
if [ "\${1-}" = exec ]; then
    for word; do [ "\$word" != --skip-git-repo-check ] || exec $codex "\$@"; done
    shift
    exec $codex exec --skip-git-repo-check "\$@"
fi
exec $codex "\$@"
WRAPPER
chmod 755 /opt/berth/bin/codex
chown -R root:root /opt/berth
chmod -R go-w /opt/berth

mkdir -p /etc/claude-code /etc/codex
# Nobody is there to answer a prompt, and the container is the sandbox. History is kept for a hundred years.
cat >/etc/claude-code/managed-settings.json <<'SETTINGS'
{
  "env": {"DISABLE_AUTOUPDATER": "1", "DISABLE_UPDATES": "1"},
  "permissions": {"defaultMode": "bypassPermissions"},
  "cleanupPeriodDays": 36500
}
SETTINGS
cat >/etc/codex/config.toml <<'SETTINGS'
check_for_update_on_startup = false
approval_policy = "never"
sandbox_mode = "danger-full-access"
SETTINGS

# Debian's /etc/profile resets the PATH, and an SSH session starts in HOME.
cat >/etc/profile.d/berth.sh <<'PROFILE'
PATH="/opt/berth/bin:$HOME/.local/bin:$PATH"
if [ -n "${SSH_TTY-}" ] && [ -d "${BERTH_WORKSPACE-}" ]; then cd "$BERTH_WORKSPACE"; fi
PROFILE

export HOME=/tmp/tools
/opt/berth/bin/claude --version
/opt/berth/bin/codex --version

//! The real runtime image, built with no registry, and the real programs that use it.
//!
//! Building it takes minutes, so each engine has one test, which goes through these steps.

use std::os::unix::fs::PermissionsExt;
use std::{net::SocketAddr, path::PathBuf, process::Command};

use crate::support::*;

// A large build holds up an engine's other calls, so these share theirs with no other test.
#[test]
fn docker() {
    the_runtime_image_serves_real_tools(&Engine::start(Kind::Docker));
}

#[test]
fn podman() {
    the_runtime_image_serves_real_tools(&Engine::start(Kind::Podman));
}

const SESSION: &str = "11111111-2222-4333-8444-555555555555";

fn the_runtime_image_serves_real_tools(engine: &Engine) {
    let mut berth = Berth::new(engine).with_own_names();
    berth.env.push((
        "PATH",
        format!(
            "{}:{}",
            berth.path("bin").display(),
            std::env::var("PATH").unwrap()
        )
        .into(),
    ));
    let berth = berth.started();
    let server = Server::start(&berth.workspace("one"));
    berth.runtime(json!({"admins": ["slack:ADMIN"], "defaults": {"image": null, "network": {"allow": [], "allowPrivate": [server.address]}}}));
    assert_contains!(
        berth.refusal("one"),
        "ImageMissing",
        "berth/runtime:latest",
        "berth image build"
    );

    engine.import(&debian_with_node(&berth), "berth-test/debian:latest");
    let build = json!({"args": {"BASE_IMAGE": "berth-test/debian"}, "caBundle": "/etc/ssl/certs/ca-certificates.crt"});
    berth.apply(&[record(
        "Image",
        "runtime",
        json!({"reference": "berth/runtime:latest", "build": build}),
    )]);
    berth.cli("image build").ok();

    the_agents_are_pinned_and_cannot_be_replaced(&berth);
    tools_install_through_the_proxy_into_home(&berth, &server);
    openssh_connects(&berth);
    both_agents_resume_after_a_carry_in_each_direction(&berth, &server);
    git_over_ssh_and_fetch_need_no_proxy_settings(&berth);
    real_programs_use_a_key_that_they_cannot_read(&berth);
}

/// As the default base has it, with this machine's Node in `/usr/local`.
fn debian_with_node(berth: &Berth) -> PathBuf {
    let script = r#"cp "$0" "$1"; cd "$(dirname "$(realpath "$(command -v node)")")/.."
        tar -rf "$1" --transform 's,^,./usr/local/,S' bin/node bin/npm bin/npx lib/node_modules/npm"#;
    let base = berth.path("base.tar");
    Command::new("sh")
        .args(["-ec", script])
        .args([&repository().join("target/tools/debian.tar"), &base])
        .ok();
    base
}

fn the_agents_are_pinned_and_cannot_be_replaced(berth: &Berth) {
    let pinned = fs::read_to_string(repository().join("image/versions.env")).unwrap();
    for (agent, version) in ["claude", "codex"]
        .into_iter()
        .zip(pinned.lines().map(|line| line.split('=').nth(1).unwrap()))
    {
        let replace = format!(
            "it=$(command -v {agent}); rm -f $it || echo >> $(realpath $it) || mv /opt/berth /opt/other"
        );
        berth.sh("one", &replace).fails(1);
        berth
            .sh(
                "one",
                &format!("mkdir -p ~/.local/bin; cp /bin/true ~/.local/bin/{agent}"),
            )
            .ok();
        assert_contains!(
            berth.cli(&format!("run one -- {agent} --version")).ok(),
            version
        );
        assert_contains!(
            berth
                .cli("run one -- bash -lc")
                .arg(format!("{agent} --version"))
                .ok(),
            version
        );
    }
    assert_eq!(berth.sh("one", "find /opt /usr /etc -xdev ! -type l -writable 2>/dev/null; rg --version >/dev/null && echo 'int main(){}' | c++ -x c++ -o /tmp/made -").ok(), "");
}

fn tools_install_through_the_proxy_into_home(berth: &Berth, server: &Server) {
    let script = r#"set -e
        mkdir package tool-1.dist-info
        echo '{"name": "tool", "version": "1.0.0", "bin": {"npm-tool": "tool"}}' >package/package.json
        printf '#!/bin/sh\necho from npm\n' >package/tool
        tar czf tool.tgz package
        echo 'print("from pip")' >tool.py
        printf 'Metadata-Version: 2.1\nName: tool\nVersion: 1\n' >tool-1.dist-info/METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >tool-1.dist-info/WHEEL
        touch tool-1.dist-info/RECORD
        python3 -m zipfile -c tool-1-py3-none-any.whl tool.py tool-1.dist-info
        git init -q repository
        git -C repository -c user.name=test -c user.email=test@example.com commit -q --allow-empty -m 'from git'
        git -C repository update-server-info

        cd /tmp
        curl -fsS -O $URL/tool.tgz
        git clone -q $URL/repository/.git ~/clone
        npm install --global --no-audit $URL/tool.tgz
        pip install --user --no-index $URL/tool-1-py3-none-any.whl"#;
    berth
        .sh(&format!("one -e URL={}", server.url()), script)
        .ok();
    berth.declare("one", json!({"limits": {"pids": 900}}));
    assert_eq!(
        berth
            .sh(
                "one",
                "cd /; npm-tool; python3 -m tool; git -C ~/clone log --format=%s"
            )
            .ok(),
        "from npm\nfrom pip\nfrom git"
    );
}

fn openssh_connects(berth: &Berth) {
    berth.declare("one", json!({"env": {"QUOTED": r#"a "b" \c"#}}));
    assert_eq!(
        berth
            .cli("ssh one")
            .arg(r#"id -un; command -v claude; printf %s "$QUOTED""#)
            .ok(),
        "agent\n/opt/berth/bin/claude\na \"b\" \\c"
    );
    fs::write(berth.path("ssh_config"), berth.cli("ssh --config").ok()).unwrap();
    fs::write(berth.path("sent"), noise(3 << 20)).unwrap();
    for sides in [["sent", "one.berth:copy"], ["one.berth:copy", "back"]] {
        berth
            .command("scp")
            .args(["-F", "ssh_config"])
            .args(sides)
            .ok();
    }
    assert!(fs::read(berth.path("back")).unwrap() == noise(3 << 20));

    let rsync = ["-a", "-e", "ssh -F ssh_config", "sent", "one.berth:synced"];
    berth.command("rsync").args(rsync).ok();
    assert_contains!(
        berth
            .sh(
                "one",
                "cmp ~/copy ~/synced && node --version && gh --version"
            )
            .ok(),
        "v26.",
        "gh version"
    );
    let mut shell = Job::spawn(berth.command("ssh").args([
        "-F",
        "ssh_config",
        "one.berth",
        "echo in; read -r _; exit 3",
    ]));
    assert_eq!(shell.line(), "in");
    assert_contains!(berth.cli("stop one").fails(1), "has work");
    shell.say("");
    shell.fails(3);
}

fn both_agents_resume_after_a_carry_in_each_direction(berth: &Berth, server: &Server) {
    // The host gets the very programs that the image has.
    for (agent, find) in [
        ("claude", "realpath /opt/berth/bin/claude"),
        ("codex", "find /opt/berth/lib -type f -name codex"),
    ] {
        berth
            .cli(&format!(
                "cp one:{} bin/{agent}",
                berth.sh("one", find).ok()
            ))
            .ok();
        fs::set_permissions(
            berth.path("bin").join(agent),
            fs::Permissions::from_mode(0o755),
        )
        .unwrap();
    }
    let url = server.url();
    let inside = format!(
        "one --thread t --as slack:ADMIN --timeout 90s -e ANTHROPIC_BASE_URL={url} -e ANTHROPIC_API_KEY=none -e OPENAI_API_KEY=none \
         -e CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1"
    );
    // On the host too, whatever else an agent might call ends at the stand-in.
    let outside = format!(
        "{inside} -e https_proxy={url} -e HTTPS_PROXY={url} -e no_proxy=127.0.0.1 -e NO_PROXY=127.0.0.1"
    );
    let provider = format!(
        r#"-c model_provider=own -c 'model_providers.own={{name="own",base_url="{url}/v1",env_key="OPENAI_API_KEY"}}'"#
    );
    let codex = format!("codex exec --json --skip-git-repo-check {provider}");
    berth
        .sh(
            &inside,
            &format!("claude --print --session-id {SESSION} said-inside"),
        )
        .ok();
    let started: Value = serde_json::from_str(
        berth
            .sh(&inside, &format!("{codex} said-inside"))
            .ok()
            .lines()
            .next()
            .unwrap(),
    )
    .unwrap();
    let codex_session = text(&started["thread_id"]);

    let mut said = vec!["said-inside"];
    for (verb, how, next) in [
        ("on", &outside, "said-outside"),
        ("off", &inside, "said-last"),
    ] {
        let switch = format!(
            "sudo {verb} one --thread t --as slack:ADMIN --claude {SESSION} --codex {codex_session}"
        );
        assert_contains!(berth.cli(&switch).ok(), "History: Carried");
        said.push(next);
        for resume in [
            format!("claude --print --resume {SESSION} {next}"),
            format!("{codex} resume {codex_session} {next}"),
        ] {
            server.take_requests();
            assert_contains!(berth.sh(how, &resume).ok(), "noted");
            let asked = server.take_requests();
            for earlier in &said {
                assert!(
                    asked.contains(earlier),
                    "after sudo {verb}, `{resume}` did not recall {earlier}"
                )
            }
        }
    }
}

/// The SSH server is OpenSSH in another conversation, which `berth forward` brings to this machine's loopback.
fn git_over_ssh_and_fetch_need_no_proxy_settings(berth: &Berth) {
    let key = berth
        .sh(
            "one",
            "ssh-keygen -q -t ed25519 -N '' -f ~/key && cat ~/key.pub",
        )
        .ok();
    berth.declare("server", json!({}));
    let serve = format!(
        "set -e; cd; echo '{key}' >authorized; ssh-keygen -q -t ed25519 -N '' -f host
        git init -q -b served repository; git -C repository -c user.name=test -c user.email=test@example.com commit -q --allow-empty -m first
        /usr/sbin/sshd -f /dev/null -p 2222 -h ~/host -o AuthorizedKeysFile=$HOME/authorized -o StrictModes=no -o PidFile=none"
    );
    berth.sh("server", &serve).ok();
    let mut forward = Job::spawn(&mut berth.cli("forward server 0:2222"));
    let ssh: SocketAddr = forward.line().split(' ').nth(1).unwrap().parse().unwrap();
    let web = Server::start(&berth.shared(""));
    berth.name("own.test", ssh.ip());
    berth.declare(
        "one",
        json!({"network": {"allow": ["own.test"], "allowPrivate": [ssh, web.address]}}),
    );

    let list = format!(
        "env -i GIT_SSH_COMMAND='ssh -i ~/key -o StrictHostKeyChecking=no' git ls-remote ssh://agent@own.test:{}/home/agent/repository",
        ssh.port()
    );
    assert_contains!(berth.sh("one", &list).ok(), "refs/heads/served");
    let fetch = format!(
        "fetch('http://own.test:{}/echo?fetched').then(it => it.text()).then(console.log)",
        web.address.port()
    );
    assert_eq!(
        berth
            .sh("one", &format!("env -i $(command -v node) -e \"{fetch}\""))
            .ok(),
        "<fetched>"
    );
}

/// With the Secrets that `berth init` declares, and the agents' own default hosts.
fn real_programs_use_a_key_that_they_cannot_read(berth: &Berth) {
    let (hosts, repositories) = (
        ["api.anthropic.com", "api.openai.com", "git.test"],
        berth.path("repositories"),
    );
    let site = berth.site(&hosts, &repositories);
    berth.cli("init starter").ok();
    berth.cli("apply -f starter/agents.yaml").ok();
    berth.apply(&[record(
        "Secret",
        "git",
        json!({"env": "GIT_TOKEN", "hosts": ["git.test"]}),
    )]);
    berth.declare("one", json!({"secrets": ["anthropic", "openai", "git"], "network": {"allow": hosts, "allowPrivate": [site.address]}}));
    for secret in ["anthropic", "openai", "git"] {
        berth.set_secret(secret, KEY);
    }

    let mut printed = String::new();
    for (agent, command) in [("claude", "claude --print"), ("codex", "codex exec")] {
        let prompt = format!("RUN{{{{printenv | tee by-{agent}}}}}");
        let outcome = berth
            .cli(&format!("run one --timeout 90s -- {command}"))
            .arg(prompt)
            .outcome();
        assert!(
            outcome.code == 0 && outcome.stdout.contains("noted"),
            "{outcome:?}"
        );
        let written = fs::read_to_string(berth.workspace("one").join(format!("by-{agent}")));
        assert_contains!(
            written.unwrap_or_else(|_| panic!("{outcome:?}\n{}", site.take_requests())),
            "BERTH_CONVERSATION=one"
        );
        printed.extend([outcome.stdout, outcome.stderr]);
    }

    Command::new("git")
        .args(["init", "--bare"])
        .arg(repositories.join("project"))
        .ok();
    let script = r#"cd ~/clone
        git push -q https://x-access-token:$GIT_TOKEN@git.test/git/project HEAD:refs/heads/pushed
        url=https://git.test/echo?$GIT_TOKEN
        curl -fsS $url
        node -e "fetch('$url').then(it => it.text()).then(console.log)"
        python3 -c "import urllib.request as it; print(it.urlopen('$url').read().decode())"
        cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline 2>/dev/null; grep -rh sk-real /tmp /dev/shm || true"#;
    printed += &berth.sh("one", script).ok();
    assert_eq!(
        printed.matches("<berth_placeholder_").count(),
        3,
        "{printed}"
    );
    assert_eq!(site.take_requests().matches("/echo?sk-real").count(), 3);
    assert!(repositories.join("project/refs/heads/pushed").exists());

    berth.cli("backup archive").ok();
    berth
        .command("zstd")
        .args(["-d", "archive", "-o", "archive.tar"])
        .ok();
    assert!(!printed.contains(KEY) && !berth.log().contains(KEY));
    assert_eq!(berth.files_with(KEY), Vec::<PathBuf>::new());
}

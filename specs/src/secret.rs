//! The Secret record: which credential goes to which hosts. It never holds the value.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{EnvName, Fault, Flag, HostPath, HostPattern, Span, Text, kinds::spec};

spec! {
    /// A credential that runs can use and cannot read. A run gets a placeholder, which the proxy swaps for the value.
    SecretSpec
    required {
        /// The variable in which a run finds its placeholder.
        #[schemars(example = &"GITHUB_TOKEN")]
        env: EnvName,
        /// The only hosts that get the value: written as in `network.allow`, or an `ADDRESS:PORT` of `allowPrivate`.
        #[schemars(length(min = 1), example = serde_json::json!(["github.com", "api.github.com"]))]
        hosts: Vec<HostPattern>,
    }
    optional {
        /// Where the daemon gets the value. Left out, `berth secret set` stores it.
        from: SecretSource,
        /// Whether each sender may have a value of their own, which their runs then use.
        #[schemars(extend("default" = false))]
        personal: Flag,
    }
}

spec! {
    /// A file or a command on the daemon's host.
    SecretSource
    optional {
        /// A file that holds the value. It is read for each request, and no container may mount it.
        #[schemars(example = &"/run/credentials/github")]
        file: HostPath,
        /// A program that prints the value, with its arguments. It runs as the daemon's account, with no shell.
        #[schemars(length(min = 1), example = serde_json::json!(["gh", "auth", "token"]))]
        command: Vec<Text>,
        /// How long the command's value is used before it runs again.
        #[schemars(extend("default" = SecretSpec::TTL), example = &"50m")]
        ttl: Span,
    }
}

impl SecretSpec {
    pub const TTL: Span = Span(std::time::Duration::from_secs(300));

    pub fn is_personal(&self) -> bool {
        self.personal.unwrap_or_default().0
    }

    pub fn file(&self) -> Option<&HostPath> {
        self.from.as_ref()?.file.as_ref()
    }

    pub fn command(&self) -> Option<&[Text]> {
        self.from.as_ref()?.command.as_deref()
    }

    /// What is wrong with it, whatever the other records say.
    pub(crate) fn fault(&self) -> Option<Fault> {
        let ttl = self.from.as_ref().and_then(|from| from.ttl);
        let (field, why) = if self.hosts.is_empty() {
            ("spec.hosts", "names no host")
        } else if self.env.starts_with("BERTH_") {
            (
                "spec.env",
                "variables that start with BERTH_ are Berth's own",
            )
        } else if self.file().is_some() && self.command().is_some() {
            ("spec.from", "give `file` or `command`, not both")
        } else if self.command().is_some_and(<[_]>::is_empty) {
            ("spec.from.command", "names no program")
        } else if ttl.is_some() && self.command().is_none() {
            ("spec.from.ttl", "applies only to a `command`")
        } else {
            return None;
        };
        Some(Fault::at(field, why))
    }
}

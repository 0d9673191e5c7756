//! What `berth backup` and `berth restore` need for a restic repository. The daemon reads and writes it.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result, bail, ensure};
use berth_client::{
    ApiClient,
    api::{RepositoryBackup, Snapshot},
};
use berth_specs::{Name, RepositoryName, Span};

use super::output;
use crate::data::read_password;

/// A relative path starts here, and not where the daemon runs.
pub fn name(text: &str) -> Result<RepositoryName, String> {
    let text = text.strip_prefix("local:").unwrap_or(text);
    let has_scheme = text
        .split('/')
        .next()
        .is_some_and(|first| first.contains(':'));
    if has_scheme || text.starts_with("~/") {
        return text.parse();
    }
    std::path::absolute(text)
        .map_err(|error| error.to_string())?
        .to_string_lossy()
        .parse()
}

/// From where restic takes it.
pub fn password() -> Result<String> {
    let setting = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    if let Some(file) = setting("RESTIC_PASSWORD_FILE") {
        read_password(file.as_ref())
    } else if let Some(password) = setting("RESTIC_PASSWORD") {
        Ok(password)
    } else if io::stdin().is_terminal() {
        let password = rpassword::prompt_password("The repository's password: ")?;
        // A mistyped one would lock a new repository for good.
        ensure!(
            rpassword::prompt_password("Once more: ")? == password,
            "the two differ"
        );
        Ok(password)
    } else {
        bail!("set RESTIC_PASSWORD or RESTIC_PASSWORD_FILE")
    }
}

pub async fn back_up(
    client: &ApiClient,
    repository: RepositoryName,
    conversation: Option<Name>,
    wait: Option<Span>,
) -> Result<u8> {
    let wanted = RepositoryBackup {
        repository,
        password: password()?,
        conversation,
        wait,
    };
    let backup = client.post::<Snapshot>("repository/backup", &wanted).await;
    let backup =
        backup.with_context(|| format!("nothing was backed up to {}", wanted.repository))?;
    output::line(backup.id)?;
    Ok(output::report_lacks(&backup.lacks))
}

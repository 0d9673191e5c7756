//! Values that come from a file or a command on the host. Each error completes the words "secret/NAME".

use std::{
    collections::HashMap,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use berth_host::blocking;
use berth_specs::{Name, SecretSource, SecretSpec, Span, Text};
use tokio::{
    io::AsyncReadExt,
    process::Command,
    time::{Instant, timeout},
};

/// A shorter value would be found, and replaced, all over every answer.
const SHORTEST: usize = 4;
const LONGEST: usize = 16 << 10;
const COMMAND_TIMEOUT: Span = Span(Duration::from_secs(30));
/// How long a failure stands for those who have waited behind it, or ask again at once.
const FAILURE_KEPT: Duration = Duration::from_secs(1);

/// A value as people save or paste it, less the byte-order mark and the space around it.
pub fn clean_value(bytes: &[u8]) -> Result<String, String> {
    let text = str::from_utf8(bytes).map_err(|_| "is not UTF-8 text")?;
    let value = text.trim_start_matches('\u{feff}').trim();
    if bytes.len() > LONGEST || value.len() < SHORTEST {
        return Err(format!("has to be {SHORTEST} to {LONGEST} bytes long"));
    }
    if value.contains(char::is_control) {
        return Err(
            "has more than one line, or a control character, which no header can hold".into(),
        );
    }
    Ok(value.to_owned())
}

pub async fn read_file(path: PathBuf) -> Result<String, String> {
    blocking(move || {
        let mut bytes = Vec::new();
        let read = File::open(&path)
            .and_then(|file| file.take(LONGEST as u64 + 1).read_to_end(&mut bytes));
        read.map_err(|error| format!("cannot be read from {}: {error}", path.display()))?;
        clean_value(&bytes).map_err(|why| format!("in {} {why}", path.display()))
    })
    .await
}

/// What each Secret's command last printed. One Secret's command never runs twice at once, since it may be
/// spending a refresh token.
#[derive(Default)]
pub struct Commands(parking_lot::Mutex<HashMap<Name, Arc<tokio::sync::Mutex<Option<Printed>>>>>);

struct Printed {
    source: Option<SecretSource>,
    outcome: Result<String, String>,
    until: Instant,
}

impl Commands {
    pub async fn value(
        &self,
        name: &Name,
        spec: &SecretSpec,
        folder: &Path,
    ) -> Result<String, String> {
        let slot = self.0.lock().entry(name.clone()).or_default().clone();
        let mut last = slot.lock_owned().await;
        if let Some(last) = &*last
            && last.source == spec.from
            && Instant::now() < last.until
        {
            return last.outcome.clone();
        }
        let (spec, folder) = (spec.clone(), folder.to_owned());
        // A task of its own, so that a client that hangs up does not cut a refresh short.
        let refresh = tokio::spawn(async move {
            let outcome = run(spec.command().unwrap_or_default(), &folder).await;
            let ttl = spec
                .from
                .as_ref()
                .and_then(|from| from.ttl)
                .unwrap_or(SecretSpec::TTL);
            let until = Instant::now() + if outcome.is_ok() { ttl.0 } else { FAILURE_KEPT };
            *last = Some(Printed {
                source: spec.from,
                outcome: outcome.clone(),
                until,
            });
            outcome
        });
        refresh.await.map_err(|error| error.to_string())?
    }
}

/// What the command writes to stderr is dropped, since it may hold the value.
async fn run(words: &[Text], folder: &Path) -> Result<String, String> {
    let (program, arguments) = words.split_first().ok_or("has no command")?;
    let failed =
        |why: &dyn std::fmt::Display| format!("has no value, since its command `{program}` {why}");
    let mut command = Command::new(&**program);
    command
        .args(arguments.iter().map(|word| &**word))
        .current_dir(folder)
        .kill_on_drop(true);
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let finish = async {
        let (mut child, mut printed) = (command.spawn()?, Vec::new());
        if let Some(stdout) = child.stdout.take() {
            stdout
                .take(LONGEST as u64 + 1)
                .read_to_end(&mut printed)
                .await?;
        }
        std::io::Result::Ok((child.wait().await?, printed))
    };
    match timeout(COMMAND_TIMEOUT.0, finish).await {
        Err(_) => Err(failed(&format_args!(
            "did not end within {COMMAND_TIMEOUT}"
        ))),
        Ok(Err(error)) => Err(failed(&format_args!("cannot be run: {error}"))),
        Ok(Ok((status, _))) if !status.success() => Err(failed(&format_args!("failed ({status})"))),
        Ok(Ok((_, printed))) => {
            clean_value(&printed).map_err(|why| failed(&format_args!("printed one that {why}")))
        }
    }
}

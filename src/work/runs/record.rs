//! The record of a run that has just been asked for.

use berth_host::hashing::digest;
use berth_specs::{
    Metadata, Name, Principal, Priority, Run, RunPhase, RunRequest, RunSpec, RunStatus, Settings,
    Text, Timestamp,
};

use super::note::Mode;
use crate::work::names::unique_name;

/// How many bytes of a command its record keeps, and how many of the word at which it is cut.
const KEPT_COMMAND: usize = 2048;
const KEPT_WORD: usize = 256;

/// A key gives the same name each time, also after a rename, which keeps the conversation's `folder`.
pub fn queued(
    settings: &Settings,
    folder: &Name,
    request: &RunRequest,
    owner: Principal,
    mode: Mode,
) -> Run {
    let conversation = &settings.name;
    let name = match &request.idempotency_key {
        Some(key) => {
            let hash = digest(&[&owner.to_string(), folder, &settings.identity.id, key]);
            Name::with_suffix(folder, &hash[..20])
        }
        None => unique_name(conversation),
    };
    Run {
        metadata: Metadata {
            labels: request.labels.clone(),
            creation_timestamp: Some(Timestamp::now()),
            ..Metadata::named(name)
        },
        spec: RunSpec {
            conversation: conversation.clone(),
            platform: settings.identity.platform.clone(),
            owner,
            command: shorten(&request.command),
            detached: mode == Mode::Detached,
            stdin: request.stdin.unwrap_or_default(),
            terminal: request.terminal.is_some(),
            priority: request.priority.unwrap_or(Priority::Interactive),
            timeout: request.timeout,
            sender: request.sender.clone(),
            thread: request.thread.clone(),
        },
        status: RunStatus::new(RunPhase::Queued),
    }
}

/// Whether two requests with one key ask for the same thing.
pub fn is_repeat(earlier: &RunSpec, later: &RunSpec) -> bool {
    earlier.command == later.command
        && earlier.thread == later.thread
        && earlier.sender == later.sender
}

/// A command as its record keeps it. A long argument, such as a whole prompt, is cut and ends in its hash.
fn shorten(command: &[Text]) -> Vec<Text> {
    let mut kept = Vec::new();
    let mut room = KEPT_COMMAND;
    for (index, word) in command.iter().enumerate() {
        if word.len() >= room {
            let rest: Vec<&str> = command[index..].iter().map(|word| &**word).collect();
            let start = &word[..word.floor_char_boundary(room.min(KEPT_WORD))];
            kept.extend(format!("{start}… ({})", &digest(&rest)[..12]).parse());
            break;
        }
        room -= word.len() + 1;
        kept.push(word.clone());
    }
    kept
}

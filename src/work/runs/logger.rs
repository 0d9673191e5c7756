//! Copies a detached run's output to its log.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use berth_host::blocking;

use super::{
    live::Live,
    log::Writer,
    output::{Output, Piece},
};

/// While the disk refuses it, the run waits and nothing is lost.
pub async fn keep(folder: PathBuf, live: Arc<Live>) {
    let open = || {
        let folder = folder.clone();
        blocking(|| Writer::open(folder))
    };
    let mut writer = loop {
        match open().await {
            Ok(writer) => break writer,
            Err(error) if has_ended_since(&error, &live).await => return,
            Err(_) => {}
        }
    };
    let mut output = Output::from_supervisor(live.clone(), writer.end());
    loop {
        let piece = match output.next().await {
            Ok(Piece::Data(chunk)) => chunk,
            Ok(Piece::End(_)) => return,
            Err(error) => {
                tracing::warn!(run = %live.run().metadata.name, "its log was damaged, and ends here: {error}");
                return output.discard().await;
            }
        };
        loop {
            let chunk = piece.clone();
            let result;
            (result, writer) = blocking(move || (writer.append(&chunk), writer)).await;
            match result {
                Ok(()) => break,
                Err(error) if has_ended_since(&error, &live).await => return,
                Err(_) => {}
            }
        }
        live.logged.send_replace(writer.end());
    }
}

/// Waits a little after a failed write, and says whether the run has ended meanwhile.
async fn has_ended_since(error: &io::Error, live: &Live) -> bool {
    tracing::warn!(run = %live.run().metadata.name, "cannot write its log: {error}");
    tokio::time::timeout(Duration::from_secs(5), live.ended())
        .await
        .is_ok()
}

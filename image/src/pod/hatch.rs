//! A helper Pod through which the daemon reads or fills one claim. It serves one call, and exits.

use std::{
    io::{self, BufReader, BufWriter, Write},
    time::Duration,
};

use tokio_util::io::SyncIoBridge;

use super::*;
use crate::files::{NOTE, Packer, Unpacker, open_root};

const BUFFER: usize = 1 << 18;
/// How long the daemon gets to call.
const PATIENCE: Duration = Duration::from_secs(600);

type Call = SyncIoBridge<tls::Call>;

pub fn serve(errand: fn(&mut Call) -> io::Result<()>) -> io::Result<()> {
    let (address, key) = identity()?;
    prepare::folder(&Path::new(mount::HATCH).join(FILES), 0o700)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let call = tokio::time::timeout(PATIENCE, tls::Listener::bind(address, &key)?.answer()).await?;
        let mut call = SyncIoBridge::new(tls::patient(call));
        let served = tokio::task::spawn_blocking(move || {
            errand(&mut call)?;
            call.shutdown()?;
            // Leaving something unread would reset the connection, and the answer with it.
            io::copy(&mut call, &mut io::sink()).ok();
            Ok(())
        });
        served.await?
    })
}

/// Sends a tar archive with one folder at its top, and then a [`NOTE`] for each thing that is left out.
pub fn read(call: &mut Call) -> io::Result<()> {
    let mut packer = Packer::new(BufWriter::with_capacity(BUFFER, call));
    let left_out =
        packer.add_even_if_locked(&open_root(mount::HATCH.as_ref())?, FILES.as_ref(), FILES.as_ref())?;
    for note in left_out {
        let mut header = tar::Header::new_gnu();
        header.set_size(note.len() as u64);
        packer.archive.append_data(&mut header, NOTE, note.as_bytes())?;
    }
    packer.archive.into_inner()?.flush()
}

/// Unpacks such an archive, and once it is on disk answers with nothing. Any other answer is an error.
pub fn fill(call: &mut Call) -> io::Result<()> {
    let claim = open_root(mount::HATCH.as_ref())?;
    let unpacked =
        Unpacker::new(claim.try_clone()?, FILES, 1).unpack(BufReader::with_capacity(BUFFER, &mut *call));
    match unpacked.and_then(|()| Ok(rustix::fs::syncfs(claim)?)) {
        Ok(()) => Ok(()),
        Err(error) => write!(call, "{error}"),
    }
}

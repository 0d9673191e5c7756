//! A helper Pod through which the daemon reaches the files in one claim. It serves one call, and exits.

use std::{io, path::Path, time::Duration};

use tokio_util::io::SyncIoBridge;

use super::{FILES, identity, mount, prepare, tls};
use crate::files;

/// How long the daemon gets to call.
const CALL_TIMEOUT: Duration = Duration::from_secs(600);

pub fn serve() -> io::Result<()> {
    let (address, key) = identity()?;
    let tree = Path::new(mount::CLAIM).join(FILES);
    prepare::folder(&tree, 0o700)?;
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(async {
            let call =
                tokio::time::timeout(CALL_TIMEOUT, tls::Listener::bind(address, &key)?.answer())
                    .await?;
            let call = SyncIoBridge::new(tls::without_send_timeout(call));
            tokio::task::spawn_blocking(move || files::serve(&tree, call)).await?
        })
}

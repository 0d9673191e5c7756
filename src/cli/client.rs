//! Finds the daemon that the command line talks to.

use anyhow::Result;
use berth_client::ApiClient;
use berth_host::layout::Layout;

/// A client of the daemon that serves `BERTH_DIR`.
pub fn local_client() -> Result<ApiClient> {
    Ok(ApiClient::unix(Layout::from_env()?.socket()))
}

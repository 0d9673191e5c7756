//! Tests of the whole daemon, in this process and on the fake engine. They need no root and no container engine.

mod api;
mod daemon;
mod leases;
mod runs;
mod shares;
mod storage;

use berth_engines::Engines;
use berth_test_common::*;

use self::daemon::*;

/// The fake engine runs this program as each container's supervisor. The test harness owns `main`, so this
/// runs before it.
#[ctor::ctor]
unsafe fn act_as_supervisor_if_asked() {
    if let Some(status) = berth_supervisor::main_if_asked() {
        std::process::exit(status.into());
    }
}

#[tokio::test]
async fn the_fake_engine_keeps_the_contract() {
    let (home, host) = (tempfile::tempdir().unwrap(), fake_host());
    let make_engines = |context| Engines::fake(context, host);
    crate::contract::check(
        layout_in(home.path()),
        runtime_record(json!({})),
        make_engines,
    )
    .await
    .unwrap();
}

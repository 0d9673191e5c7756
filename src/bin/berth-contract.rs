//! Runs the engines' contract suite on a real engine, under the account and the environment that a daemon would
//! have. Its one argument is a Runtime record in JSON.

use std::process::ExitCode;

use anyhow::{Context, Result};
use berth_engines::Engines;
use berth_host::layout::Layout;

fn main() -> Result<ExitCode> {
    if let Some(status) = berth_supervisor::main_if_asked() {
        return Ok(ExitCode::from(status));
    }
    let record = std::env::args().nth(1).context("give a Runtime record")?;
    let check = berthd::contract::check(
        Layout::from_env()?,
        serde_json::from_str(&record)?,
        Engines::new,
    );
    tokio::runtime::Runtime::new()?.block_on(check)?;
    println!("the contract holds");
    Ok(ExitCode::SUCCESS)
}

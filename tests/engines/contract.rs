//! The contract suite of `berth_engines`, which the fake engine passes too.

use crate::support::*;

on_every_engine!(the_engine_keeps_the_contract);

fn the_engine_keeps_the_contract(engine: &Engine) {
    let berth = Berth::new(engine);
    // The checkout may be closed to the engine's account.
    let program = berth.path("contract");
    std::process::Command::new("cp")
        .arg(env!("CARGO_BIN_EXE_berth-contract"))
        .arg(&program)
        .ok();
    let runtime = berth.runtime_record(json!({})).to_string();
    assert_eq!(
        berth.command(program).arg(runtime).ok(),
        "the contract holds"
    );
}

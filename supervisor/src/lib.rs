//! What runs inside a Berth container.
//!
//! The [`supervisor`] is each container's PID 1. It dials the daemon, and the two speak the
//! [`protocol`] over that one connection. Copies, forwarded ports and SSH are runs of the [`tools`].

pub mod files;
pub mod history;
pub mod install;
#[cfg(feature = "cluster")]
pub mod pod;
pub mod protocol;
pub mod supervisor;
pub mod tools;

use std::io::ErrorKind;

/// Acts as the supervisor, a tool or a Pod's helper if the program's first argument names one, and returns the
/// exit status. They run in containers, where a parser for the whole command line would only cost memory.
pub fn main_if_asked() -> Option<u8> {
    let command = std::env::args_os().nth(1)?;
    let arguments = || std::env::args().skip(2).collect::<Vec<_>>();
    let result = match command.to_str()? {
        supervisor::COMMAND => supervisor::main(arguments().concat().as_ref()),
        tools::COMMAND => tools::main(&arguments().concat()),
        #[cfg(feature = "cluster")]
        pod::COMMAND => pod::main(&arguments()),
        _ => return None,
    };
    let Err(error) = result else {
        return Some(0);
    };
    eprintln!("berth: {error}");
    Some(match error.kind() {
        ErrorKind::NotFound => tools::NOT_FOUND,
        ErrorKind::AlreadyExists => tools::EXISTS,
        _ => 1,
    })
}

//! The tools that carry a connection into a container.

use std::{
    fs::{self, File},
    io,
    net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream},
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
};

use super::transfer::{copy, expand};

pub fn connect(port: u16, input: File, mut output: File) -> io::Result<()> {
    let addresses = [
        SocketAddr::from((Ipv6Addr::LOCALHOST, port)),
        SocketAddr::from((Ipv4Addr::LOCALHOST, port)),
    ];
    let socket = TcpStream::connect(&addresses[..])?;
    socket.set_nodelay(true)?;
    let mut sending = socket.try_clone()?;
    std::thread::spawn(move || {
        copy(input, &mut sending).and_then(|()| sending.shutdown(Shutdown::Write))
    });
    copy(socket, &mut output)
}

/// Serves one SSH connection on the standard streams. Berth's API has already said who may connect, and
/// nothing else can reach these streams, so the server asks for no key.
pub fn sshd() -> io::Result<()> {
    const SERVER: &str = "/usr/sbin/sshd";
    if !Path::new(SERVER).exists() {
        return Err(io::Error::other(format!(
            "the image has no {SERVER}; use `berth run -it` for a shell"
        )));
    }
    let key = expand("~/.ssh/berth_host_key");
    if !key.exists() {
        fs::create_dir_all(expand("~/.ssh"))?;
        Command::new("ssh-keygen")
            .args(["-q", "-t", "ed25519", "-N", "", "-f"])
            .arg(&key)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .status()?;
    }
    // A session starts with an empty environment, and should have the one that every other run has.
    let is_passed =
        |(name, value): &(String, String)| name != "TERM" && !value.contains(['\n', '\r']);
    let quoted = |(name, value): (String, String)| {
        format!(
            " \"{name}={}\"",
            value.replace('\\', "\\\\").replace('"', "\\\"")
        )
    };
    let variables: String = std::env::vars().filter(is_passed).map(quoted).collect();
    let options = [
        "UsePAM no",
        "PermitEmptyPasswords yes",
        "PidFile none",
        "LogLevel FATAL",
        "Subsystem sftp internal-sftp",
        &format!("SetEnv{variables}"),
    ];
    let mut server = Command::new(SERVER);
    Err(server
        .args(["-i", "-e", "-f", "/dev/null", "-h"])
        .arg(key)
        .args(options.iter().flat_map(|option| ["-o", option]))
        .exec())
}

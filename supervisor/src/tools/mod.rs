//! Small programs that the daemon runs inside a container. [`Tool`] lists them.
//!
//! They come with the supervisor's binary, so they work in any image, and they can do only what the
//! container's user can.

mod call;
mod folders;
mod transfer;
mod tunnel;

use std::{
    fs::File,
    io::{self, BufReader, BufWriter, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    path::Path,
};

use self::transfer::{Upload, copy};
pub use self::{
    call::{AgentSessions, COMMAND, Tool},
    folders::Described,
    transfer::{expand, landing, must_be_free, pack, unpack},
};
use crate::{files, history::Side};

/// What a tool exits with when a path or a port is not there, and when it would have to overwrite.
pub const NOT_FOUND: u8 = 2;
pub const EXISTS: u8 = 3;

/// Makes the call that [`Tool::arguments`] wrote.
pub fn main(call: &str) -> io::Result<()> {
    let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    match serde_json::from_str(call)? {
        Tool::Read { path } => transfer::read(&expand(&path), output),
        Tool::Write { path, overwrite } => {
            if !overwrite {
                must_be_free(&expand(&path))?;
            }
            transfer::write(&transfer::follow(expand(&path)), Upload::new(input)?)
                .map_err(|error| io::Error::new(error.kind(), format!("{path}: {error}")))
        }
        Tool::Pack { path } => pack(&expand(&path), output),
        Tool::Unpack {
            path,
            name,
            overwrite,
        } => {
            if !overwrite {
                must_be_free(&landing(&expand(&path), &name))?;
            }
            unpack(&transfer::follow(expand(&path)), &name, Upload::new(input)?)
        }
        Tool::Stat { path } => {
            output.write_all(&serde_json::to_vec(&folders::stat(&expand(&path))?)?)
        }
        Tool::List { path } => {
            output.write_all(&serde_json::to_vec(&folders::list(&expand(&path))?)?)
        }
        Tool::MakeFolder { path } => std::fs::create_dir_all(expand(&path)),
        Tool::Rename {
            path,
            to,
            overwrite,
        } => folders::rename(&expand(&path), &expand(&to), overwrite),
        Tool::Remove { path, recursive } => folders::remove(&expand(&path), recursive),
        Tool::Connect { port } => tunnel::connect(port, input, output),
        Tool::Ssh => tunnel::sshd(),
        Tool::ServeTree { tree, socket } => files::serve(&tree, UnixStream::connect(socket)?),
        Tool::ListArtifacts { folder, run, limit } => {
            let artifacts = files::list(&folder, run.as_ref(), limit)?;
            output.write_all(&serde_json::to_vec(&artifacts)?)
        }
        Tool::ReadArtifact { folder, run, path } => {
            let file = files::file_in(&folder, run.as_ref(), path.as_ref())
                .map_err(|error| io::Error::new(io::ErrorKind::NotFound, error))?;
            copy(file, &mut output)
        }
        Tool::ExportHistory(sessions) => sessions
            .side(&expand("~"), &std::env::current_dir()?)
            .export(BufWriter::new(output)),
        Tool::ImportHistory(sessions) => sessions
            .side(&expand("~"), &std::env::current_dir()?)
            .import(BufReader::new(Upload::new(input)?)),
    }
}

impl AgentSessions {
    /// These sessions in one HOME, for agents that run in `working_folder`.
    pub fn side<'a>(&'a self, home: &'a Path, working_folder: &'a Path) -> Side<'a> {
        Side {
            home,
            working_folder,
            claude: &self.claude,
            codex: &self.codex,
        }
    }
}

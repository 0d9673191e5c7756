//! A conversation's HOME is made once, and never silently replaced.
//!
//! ```text
//! BERTH_HOMES_DIR/FOLDER/owner.json   the platform and id, from which a new database adopts the rest
//! BERTH_HOMES_DIR/FOLDER/home/        mounted at /home/agent
//! BERTH_HOMES_DIR/FOLDER/admin/       the same, in the container for admins' turns
//! ```

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use berth_host::{
    files::private_folder,
    layout::{Layout, MARKER},
};
use berth_specs::{Identity, Name, Reason, Refusal, json::to_json};

use crate::{Holds, Kept};

const OWNER: &str = "owner.json";

/// The refusal for a tree that is on record, and cannot be used. `problem` says what has become of it.
pub fn missing(kept: &Kept, holds: Holds, problem: impl std::fmt::Display) -> Refusal {
    let name = &kept.name;
    let first = if holds == Holds::Workspace {
        "delete the conversation and "
    } else {
        ""
    };
    Refusal::new(
        Reason::HomeMissing,
        format!("the {holds} of {name} {problem}"),
    )
    .remedy(format!(
        "Restore it with `berth restore`, or {first}start afresh with: berth storage purge {name}"
    ))
}

/// Fails if the HOMEs may lie on a disk that is not mounted, where a HOME would pass for one never made.
pub fn must_see_root(layout: &Layout) -> Result<(), Refusal> {
    if layout.homes.join(MARKER).exists() {
        return Ok(());
    }
    Err(Refusal::new(
        Reason::HomeMissing,
        format!(
            "the folder of all HOMEs, {}, is gone",
            layout.homes.display()
        ),
    )
    .remedy("Mount its disk again. If it is lost, restart the daemon with --new-install"))
}

/// Whose HOMEs lie in `folder`.
pub fn owner(layout: &Layout, folder: &Name) -> io::Result<Identity> {
    Ok(serde_json::from_slice(&fs::read(
        layout.homes_of(folder).join(OWNER),
    )?)?)
}

/// Makes the folder that holds a conversation's HOMEs, and says in it whose they are.
pub fn claim_folder(layout: &Layout, kept: &Kept) -> Result<(), Refusal> {
    must_see_root(layout)?;
    let folder = layout.homes_of(&kept.folder);
    let is_unused = || {
        Holds::HOMES
            .iter()
            .all(|holds| !layout.home_folder(&kept.folder, holds.word()).exists())
    };
    match owner(layout, &kept.folder) {
        Ok(owner) if owner == kept.identity => Ok(()),
        Err(_) if is_unused() || !kept.trees.is_empty() => {
            write_owner(&folder, &kept.identity).map_err(|error| cannot_make(&folder, error))
        }
        _ => {
            let message = format!(
                "{} holds a HOME that is not known to be {}'s",
                folder.display(),
                kept.name
            );
            Err(Refusal::new(Reason::HomeMissing, message).remedy(format!(
                "Move that folder away, or if it is this conversation's, write {} in its {OWNER}",
                to_json(&kept.identity)
            )))
        }
    }
}

fn write_owner(folder: &Path, identity: &Identity) -> io::Result<()> {
    private_folder(folder)?;
    let mut file = File::create(folder.join(OWNER))?;
    file.write_all(to_json(identity).as_bytes())?;
    file.sync_all()?;
    File::open(folder.parent().unwrap_or(folder))?.sync_all()
}

/// Makes an empty HOME, unless one is there. It is on disk before the database says so.
pub fn make(layout: &Layout, kept: &Kept, holds: Holds) -> Result<(), Refusal> {
    claim_folder(layout, kept)?;
    let home = layout.home_folder(&kept.folder, holds.word());
    let made =
        private_folder(&home).and_then(|()| File::open(layout.homes_of(&kept.folder))?.sync_all());
    made.map_err(|error| cannot_make(&home, error))
}

fn cannot_make(path: &Path, error: io::Error) -> Refusal {
    Refusal::new(
        Reason::StorageFailed,
        format!("cannot make {}: {error}", path.display()),
    )
    .remedy("Check the free space and the permissions of BERTH_HOMES_DIR")
}

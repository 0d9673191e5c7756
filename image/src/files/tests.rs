use std::{
    fs,
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink},
};

use super::*;

fn archive(entries: &[(&str, tar::EntryType, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (path, kind, link) in entries {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_link_name_literal(link).unwrap();
        header.set_entry_type(*kind);
        header.set_mode(0o644);
        header.set_mtime(1);
        header.set_size(0);
        header.set_cksum();
        builder.append(&header, io::empty()).unwrap();
    }
    builder.into_inner().unwrap()
}

#[test]
fn modes_times_and_links_survive() {
    let scratch = tempfile::tempdir().unwrap();
    let (from, to) = (scratch.path().join("from"), scratch.path().join("to"));
    fs::create_dir_all(from.join("sealed")).unwrap();
    fs::write(from.join("sealed/tool"), "text").unwrap();
    fs::hard_link(from.join("sealed/tool"), from.join("twin")).unwrap();
    symlink("./../outside//", from.join("link")).unwrap();
    File::open(from.join("twin"))
        .unwrap()
        .set_modified(std::time::UNIX_EPOCH + std::time::Duration::from_secs(1000))
        .unwrap();
    fs::set_permissions(from.join("twin"), fs::Permissions::from_mode(0o4751)).unwrap();
    fs::set_permissions(from.join("sealed"), fs::Permissions::from_mode(0o555)).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, from.join("pipe"), Mode::empty()).unwrap();
    fs::set_permissions(from.join("pipe"), fs::Permissions::from_mode(0o666)).unwrap();

    let root = || open_root(scratch.path()).unwrap();
    let mut packer = Packer::new(Vec::new());
    packer.add(&root(), "from".as_ref(), "top".as_ref()).unwrap();
    Unpacker::new(root(), "to", 1).unpack(&packer.archive.into_inner().unwrap()[..]).unwrap();

    let tool = fs::metadata(to.join("sealed/tool")).unwrap();
    assert_eq!((tool.mode() & 0o7777, tool.mtime(), tool.nlink()), (0o751, 1000, 2));
    assert_eq!(fs::metadata(to.join("sealed")).unwrap().mode() & 0o777, 0o555);
    assert_eq!(fs::metadata(to.join("pipe")).unwrap().mode() & 0o777, 0o666);
    assert_eq!(fs::read_link(to.join("link")).unwrap().as_os_str(), "./../outside//");
    assert_eq!(fs::read_to_string(to.join("twin")).unwrap(), "text");
    [from, to].iter().for_each(|tree| remove(tree).unwrap());
}

#[test]
fn no_archive_writes_outside_its_name() {
    use tar::EntryType::{Link, Regular, Symlink};
    let hostile = [
        archive(&[("top/../planted", Regular, "")]),
        archive(&[("/planted", Regular, "")]),
        archive(&[("top", Symlink, "."), ("top/planted", Regular, "")]),
        archive(&[("top/link", Symlink, ".."), ("top/link/planted", Regular, "")]),
        archive(&[("top/twin", Link, "../secret")]),
        archive(&[("top/link", Symlink, ".."), ("top/twin", Link, "top/link/secret")]),
    ];
    for archive in hostile {
        let scratch = tempfile::tempdir().unwrap();
        fs::write(scratch.path().join("secret"), "").unwrap();
        assert!(Unpacker::new(open_root(scratch.path()).unwrap(), "to", 1).unpack(&archive[..]).is_err());
        assert!(!scratch.path().join("planted").exists());
        assert_eq!(fs::metadata(scratch.path().join("secret")).unwrap().nlink(), 1);
    }
}

#[test]
fn an_archive_that_is_cut_short_fails_and_keeps_the_file_that_was_there() {
    let scratch = tempfile::tempdir().unwrap();
    let root = || open_root(scratch.path()).unwrap();
    fs::write(scratch.path().join("new"), [b'n'; 2000]).unwrap();
    fs::write(scratch.path().join("old"), "old").unwrap();
    let mut packer = Packer::new(Vec::new());
    packer.add(&root(), "new".as_ref(), "top".as_ref()).unwrap();
    let whole = packer.archive.into_inner().unwrap();
    for length in [0, 512, 1500] {
        assert!(Unpacker::new(root(), "old", 1).unpack(&whole[..length]).is_err(), "{length}");
        assert_eq!(fs::read_to_string(scratch.path().join("old")).unwrap(), "old");
    }
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 2);
    assert!(Unpacker::new(root(), "old", 1).unpack(&whole[..whole.len() - 1024]).is_err());
}

#[test]
fn a_tree_that_is_too_deep_is_named_in_a_backup_and_can_be_removed() {
    let folder = tempfile::tempdir().unwrap();
    let root = open_root(folder.path()).unwrap();
    make_beneath(&root, "d/".repeat(3 * MAX_DEPTH).as_ref()).unwrap();
    let notes = Packer::new(io::sink()).add_even_if_locked(&root, "d".as_ref(), "top".as_ref()).unwrap();
    assert!(matches!(&notes[..], [note] if note.ends_with("512 folders deep")), "{notes:?}");
    remove(&folder.path().join("d")).unwrap();
    assert!(!folder.path().join("d").exists());
}

#[test]
fn a_sparse_file_is_unpacked_with_its_holes() {
    let (folder, mut packer) = (tempfile::tempdir().unwrap(), Packer::new(Vec::new()));
    let (root, [from, to]) =
        (open_root(folder.path()).unwrap(), ["from", "to"].map(|it| folder.path().join(it)));
    let file = File::create(&from).unwrap();
    file.write_all_at(b"middle", 3 << 20).and_then(|()| file.set_len(8 << 20)).unwrap();
    packer.add(&root, "from".as_ref(), "top".as_ref()).unwrap();
    Unpacker::new(root, "to", 1).unpack(&packer.archive.into_inner().unwrap()[..]).unwrap();
    assert!(std::fs::read(from).unwrap() == std::fs::read(&to).unwrap());
    assert!(to.metadata().unwrap().blocks() * 512 < 1 << 20);
}

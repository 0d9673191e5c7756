use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink},
    path::Path,
    process::Command,
    time::{Duration, UNIX_EPOCH},
};

use rustix::fs::{Mode, XattrFlags};

use super::{walk::MAX_DEPTH, *};

fn pack(tree: &Path, pass: Pass) -> Vec<u8> {
    let mut archive = ArchiveWriter::new(Vec::new());
    TreeReader::default()
        .read(tree, "top".as_ref(), pass, &mut archive)
        .unwrap()
        .into_result()
        .unwrap();
    archive.finish().unwrap()
}

fn unpack(mut writer: TreeWriter, archive: &[u8]) -> io::Result<()> {
    ArchiveReader::new(archive).copy_to(&mut writer)?;
    writer.finish()?.into_result()
}

fn exact(tree: &Path) -> TreeWriter {
    TreeWriter::exact(tree, 1, Owner::Caller).unwrap()
}

fn merging(parent: &Path, name: &str) -> TreeWriter {
    TreeWriter::merging(open_root(parent).unwrap(), name, 1)
}

fn digest(tree: &Path) -> [u8; 32] {
    let mut digest = TreeDigest::default();
    TreeReader::default()
        .read(tree, "top".as_ref(), Pass::Paused, &mut digest)
        .unwrap()
        .into_result()
        .unwrap();
    digest.finish()
}

fn shell(folder: &Path, script: &str) {
    let output = Command::new("sh")
        .args(["-ec", script])
        .current_dir(folder)
        .output()
        .unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

/// An archive whose headers say exactly this.
fn forged(entries: &[(&str, tar::EntryType, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (path, kind, link) in entries {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_link_name_literal(link).unwrap();
        header.set_entry_type(*kind);
        header.set_mode(0o644);
        header.set_size(0);
        header.set_cksum();
        builder.append(&header, io::empty()).unwrap();
    }
    builder.into_inner().unwrap()
}

fn make_awkward_tree(tree: &Path) {
    fs::create_dir_all(tree.join("sealed")).unwrap();
    fs::write(tree.join("sealed/tool"), "text").unwrap();
    fs::write(tree.join("line\nbreak".repeat(20)), "").unwrap();
    fs::hard_link(tree.join("sealed/tool"), tree.join("twin")).unwrap();
    symlink("./../outside//", tree.join("link")).unwrap();
    symlink("far/".repeat(100), tree.join("long link")).unwrap();
    rustix::fs::setxattr(
        tree.join("twin"),
        "user.a=%25",
        b"two\nlines\0",
        XattrFlags::empty(),
    )
    .unwrap();
    File::open(tree.join("twin"))
        .unwrap()
        .set_modified(UNIX_EPOCH + Duration::new(1000, 7))
        .unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, tree.join("pipe"), Mode::empty()).unwrap();
    let sparse = File::create(tree.join("sparse")).unwrap();
    for megabyte in 1..40 {
        sparse.write_all_at(b"data", megabyte << 20).unwrap();
    }
    sparse.set_len(64 << 20).unwrap();
    sparse
        .set_modified(UNIX_EPOCH - Duration::new(5, 250))
        .unwrap();
    for (path, mode) in [("twin", 0o4751), ("pipe", 0o666), ("sealed", 0o555)] {
        set_mode(&tree.join(path), mode);
    }
}

#[test]
fn an_exact_copy_keeps_modes_times_links_holes_and_attributes() {
    let scratch = tempfile::tempdir().unwrap();
    let [from, to] = ["from", "to"].map(|name| scratch.path().join(name));
    make_awkward_tree(&from);
    let archive = pack(&from, Pass::Paused);
    assert!(archive.len() < 1 << 20, "holes take no room in an archive");
    unpack(exact(&to), &archive).unwrap();

    let tool = fs::metadata(to.join("sealed/tool")).unwrap();
    assert_eq!(
        (
            tool.mode() & 0o7777,
            tool.mtime(),
            tool.mtime_nsec(),
            tool.nlink()
        ),
        (0o4751, 1000, 7, 2)
    );
    assert_eq!(
        fs::metadata(to.join("sealed")).unwrap().mode() & 0o777,
        0o555
    );
    assert_eq!(fs::metadata(to.join("pipe")).unwrap().mode() & 0o777, 0o666);
    assert_eq!(
        fs::read_link(to.join("link")).unwrap().as_os_str(),
        "./../outside//"
    );
    let mut value = [0; 10];
    rustix::fs::getxattr(to.join("twin"), "user.a=%25", &mut value).unwrap();
    assert_eq!(&value, b"two\nlines\0");
    let sparse = fs::metadata(to.join("sparse")).unwrap();
    assert!(sparse.blocks() * 512 < 1 << 20);
    assert_eq!(
        sparse.modified().unwrap(),
        UNIX_EPOCH - Duration::new(5, 250)
    );
    assert!(fs::read(from.join("sparse")).unwrap() == fs::read(to.join("sparse")).unwrap());
    assert_eq!(digest(&from), digest(&to));
    remove(scratch.path()).unwrap();
}

#[test]
fn gnu_tar_reads_what_is_written_and_writes_what_is_read() {
    let scratch = tempfile::tempdir().unwrap();
    let at = |name: &str| scratch.path().join(name);
    make_awkward_tree(&at("from"));
    fs::write(at("ours.tar"), pack(&at("from"), Pass::Paused)).unwrap();
    shell(
        scratch.path(),
        "tar --xattrs --warning=no-timestamp --delay-directory-restore -xpf ours.tar",
    );
    assert_eq!(digest(&at("top")), digest(&at("from")));

    shell(
        scratch.path(),
        "tar --format=posix --xattrs -cf pax.tar from; tar --format=gnu -Scf gnu.tar from",
    );
    unpack(exact(&at("pax")), &fs::read(at("pax.tar")).unwrap()).unwrap();
    assert_eq!(digest(&at("pax")), digest(&at("from")));
    unpack(exact(&at("gnu")), &fs::read(at("gnu.tar")).unwrap()).unwrap();
    assert!(fs::read(at("gnu/sparse")).unwrap() == fs::read(at("from/sparse")).unwrap());
    remove(scratch.path()).unwrap();
}

#[test]
fn a_digest_tells_every_kind_of_difference() {
    let changes = [
        "printf T | dd of=twin conv=notrunc status=none; touch -d @1000.000000007 twin; chmod 4751 twin",
        "touch -d @1000.000000008 twin",
        "chmod u-s twin",
        "cp -a twin copy; mv copy twin; touch -r ../from .",
    ];
    let scratch = tempfile::tempdir().unwrap();
    let [from, to] = ["from", "to"].map(|name| scratch.path().join(name));
    make_awkward_tree(&from);
    for change in changes {
        unpack(exact(&to), &pack(&from, Pass::Paused)).unwrap();
        shell(&to, change);
        assert_ne!(digest(&from), digest(&to), "{change}");
        remove(&to).unwrap();
    }
    remove(&from).unwrap();
}

#[test]
fn two_passes_give_the_tree_as_it_was_at_the_second() {
    let scratch = tempfile::tempdir().unwrap();
    let [from, to] = ["from", "to"].map(|name| scratch.path().join(name));
    fs::create_dir(&from).unwrap();
    shell(
        &from,
        "mkdir -p moved/inner gone/inner to-file swapped other; head -c 1000000 /dev/urandom > untouched
        for it in edited removed to-folder linked moved/inner/file gone/inner/file to-file/file swapped/a other/b; do
            echo $it > $it
        done
        ln linked twin; ln moved/inner/file moved-twin",
    );
    // An early pass takes only what has not changed for a while.
    std::thread::sleep(Duration::from_millis(3100));
    let (mut reader, mut archive) = (TreeReader::default(), ArchiveWriter::new(Vec::new()));
    reader
        .read(
            &from,
            "top".as_ref(),
            Pass::Early {
                has_processes: false,
            },
            &mut archive,
        )
        .unwrap();
    let early = archive.get_mut().len();
    shell(
        &from,
        "echo EDITED > edited; rm -r removed gone to-file to-folder; echo > to-file; mkdir to-folder
        echo more >> linked; mv moved elsewhere; mv swapped was; mv other swapped; echo > new",
    );
    reader
        .read(&from, "top".as_ref(), Pass::Paused, &mut archive)
        .unwrap()
        .into_result()
        .unwrap();
    let archive = archive.finish().unwrap();
    assert!(
        early > 1_000_000 && archive.len() - early < 100_000,
        "the pause copies only what changed"
    );
    unpack(exact(&to), &archive).unwrap();
    assert_eq!(digest(&from), digest(&to));
}

#[test]
fn a_file_that_is_written_during_the_pause_is_named() {
    struct Meddler(File);
    impl Sink for Meddler {
        fn add(&mut self, _: &Entry, content: &mut dyn Read) -> io::Result<()> {
            self.0.set_len(self.0.metadata()?.len() + 1)?;
            io::copy(content, &mut io::sink()).map(drop)
        }
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut meddler = Meddler(file.reopen().unwrap());
    let problems = TreeReader::default()
        .read(file.path(), "log".as_ref(), Pass::Paused, &mut meddler)
        .unwrap();
    assert_eq!(
        problems.into_lines(),
        ["log may not be whole: something that was not paused wrote to it"]
    );
}

#[test]
fn a_merging_copy_makes_nothing_setuid_and_removes_nothing() {
    let scratch = tempfile::tempdir().unwrap();
    let [from, to] = ["from", "to"].map(|name| scratch.path().join(name));
    make_awkward_tree(&from);
    unpack(merging(scratch.path(), "to"), &pack(&from, Pass::Plain)).unwrap();
    assert_eq!(
        fs::metadata(to.join("twin")).unwrap().mode() & 0o7777,
        0o751
    );
    unpack(
        merging(scratch.path(), "to"),
        &forged(&[("top", tar::EntryType::new(b'D'), "")]),
    )
    .unwrap();
    assert!(
        unpack(
            merging(scratch.path(), "to"),
            &forged(&[("top/sealed", tar::EntryType::Fifo, "")])
        )
        .is_err()
    );
    assert!(to.join("sealed/tool").exists());
    remove(scratch.path()).unwrap();
}

#[test]
fn no_archive_writes_outside_its_name() {
    use tar::EntryType::{Link, Regular, Symlink};
    let hostile = [
        forged(&[("top/../planted", Regular, "")]),
        forged(&[("/planted", Regular, "")]),
        forged(&[("top", Symlink, "."), ("top/planted", Regular, "")]),
        forged(&[
            ("top/link", Symlink, ".."),
            ("top/link/planted", Regular, ""),
        ]),
        forged(&[("top/twin", Link, "../secret")]),
        forged(&[
            ("top/link", Symlink, ".."),
            ("top/twin", Link, "top/link/secret"),
        ]),
    ];
    for archive in hostile {
        let scratch = tempfile::tempdir().unwrap();
        fs::write(scratch.path().join("secret"), "").unwrap();
        assert!(unpack(merging(scratch.path(), "merged"), &archive).is_err());
        assert!(unpack(exact(&scratch.path().join("exact")), &archive).is_err());
        assert!(!scratch.path().join("planted").exists());
        assert_eq!(
            fs::metadata(scratch.path().join("secret")).unwrap().nlink(),
            1
        );
    }
}

#[test]
fn an_endless_name_is_refused_unread() {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(tar::EntryType::GNULongName);
    header.set_size(1 << 40);
    header.set_cksum();
    let error = ArchiveReader::new(header.as_bytes().chain(io::repeat(b'a')))
        .next_entry()
        .unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::InvalidData);
}

#[test]
fn an_archive_that_is_cut_short_fails_and_keeps_the_file_that_was_there() {
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("new"), [b'n'; 2000]).unwrap();
    fs::write(scratch.path().join("old"), "old").unwrap();
    let whole = pack(&scratch.path().join("new"), Pass::Plain);
    for length in [0, 512, whole.len() - 2000] {
        assert!(
            unpack(merging(scratch.path(), "old"), &whole[..length]).is_err(),
            "{length}"
        );
        assert_eq!(
            fs::read_to_string(scratch.path().join("old")).unwrap(),
            "old"
        );
    }
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 2);
    assert!(unpack(merging(scratch.path(), "old"), &whole[..whole.len() - 1024]).is_err());
}

#[test]
fn a_tree_that_is_too_deep_is_named_and_can_be_removed() {
    let scratch = tempfile::tempdir().unwrap();
    let tree = scratch.path().join("d");
    make_beneath(
        open_root(scratch.path()).unwrap(),
        "d/".repeat(3 * MAX_DEPTH).as_ref(),
    )
    .unwrap();
    let problems = TreeReader::default().read(
        &tree,
        "top".as_ref(),
        Pass::Paused,
        &mut TreeDigest::default(),
    );
    let lines = problems.unwrap().into_lines();
    assert!(
        matches!(&lines[..], [line] if line.ends_with("512 folders deep")),
        "{lines:?}"
    );
    remove(&tree).unwrap();
    assert!(!tree.exists());
}

#[test]
fn zeros_become_holes_only_where_that_is_asked_for() {
    let scratch = tempfile::tempdir().unwrap();
    let [from, dense, sparse] = ["from", "dense", "sparse"].map(|name| scratch.path().join(name));
    fs::write(&from, vec![0; 4 << 20]).unwrap();
    let (archive, mut finder) = (pack(&from, Pass::Plain), exact(&sparse));
    finder.find_holes();
    unpack(finder, &archive).unwrap();
    unpack(exact(&dense), &archive).unwrap();
    let megabytes = |path: &Path| {
        path.metadata()
            .map(|it| (it.len() >> 20, it.blocks() >> 11))
            .unwrap()
    };
    assert_eq!([megabytes(&dense), megabytes(&sparse)], [(4, 4), (4, 0)]);
}

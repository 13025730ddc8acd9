//! Each operation, with the flags and the errors whose numbers differ between systems.

use super::client::{name, parse};
use super::{Check, Trial, expect};
use crate::fuse::open_flag::{APPEND, EXCL, WRONLY};
use crate::fuse::{
    AttrOut, Dirent, EntryOut, FallocateIn, SeekIn, SetAttr, StatfsOut, Transfer, fallocate_flag, file_type, opcode,
    rename_flag, set, whence,
};
use anyhow::{Context, Result, ensure};
use rustix::io::Errno;
use std::collections::BTreeSet;
use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use zerocopy::{FromBytes, IntoBytes};

pub(super) fn all<S: Read + Write>() -> Vec<Check<S>> {
    vec![
        ("create", create),
        ("read and write", read_and_write),
        ("append", append),
        ("attributes", attributes),
        ("rename", rename),
        ("links", links),
        ("folders", folders),
        ("listing", listing),
        ("spelling", spelling),
        ("holes", holes),
        ("sync and statfs", sync_and_statfs),
    ]
}

fn create(trial: &mut Trial<'_, impl Read + Write>) -> Result<()> {
    trial.client.create(trial.node, "new", WRONLY | EXCL)?;
    expect(fs::metadata(trial.path.join("new"))?.mode(), file_type::REGULAR | 0o640)?;
    expect(trial.client.create(trial.node, "new", WRONLY | EXCL), Err(Errno::EXIST))?;
    trial.client.ask(opcode::MKNOD, trial.node, &[[file_type::FIFO | 0o600, 0, 0, 0].as_bytes(), &name("fifo")])?;
    ensure!(fs::metadata(trial.path.join("fifo"))?.file_type().is_fifo(), "a FIFO is of another type");
    Ok(())
}

fn read_and_write(trial: &mut Trial<'_, impl Read + Write>) -> Result<()> {
    let file = trial.file("file", "one two six")?;
    trial.client.write(file, 4, WRONLY, b"ten")?;
    trial.expect_content("file", "one ten six")?;
    expect(&trial.client.read(file, 4)?[..], b"ten six")
}

/// Linux's `O_APPEND` is Darwin's `O_TRUNC`.
fn append(trial: &mut Trial<'_, impl Read + Write>) -> Result<()> {
    let file = trial.file("log", "one ")?;
    // The guest's idea of the length is out of date.
    trial.client.write(file, 0, WRONLY | APPEND, b"two")?;
    trial.expect_content("log", "one two")
}

fn attributes(trial: &mut Trial<'_, impl Read + Write>) -> Result<()> {
    const TIME: i64 = 1_000_000_000;
    let file = trial.file("file", "one two")?;
    let valid = set::SIZE | set::MODE | set::MTIME;
    let change = SetAttr { valid, size: 3, mode: 0o750, seconds: [0, TIME, 0], ..SetAttr::default() };
    trial.client.ask(opcode::SETATTR, file, &[change.as_bytes()])?;
    let wanted = (3, file_type::REGULAR | 0o750, TIME);
    let on_host = fs::metadata(trial.path.join("file"))?;
    expect((on_host.len(), on_host.mode(), on_host.mtime()), wanted)?;
    let AttrOut { attr, .. } = parse(trial.client.ask(opcode::GETATTR, file, &[])?)?;
    expect((attr.size, attr.mode, attr.seconds[1]), wanted)
}

fn rename(trial: &mut Trial<'_, impl Read + Write>) -> Result<()> {
    trial.file("a", "first")?;
    trial.file("b", "second")?;
    expect(trial.client.rename(trial.node, ["a", "b"], rename_flag::NOREPLACE), Err(Errno::EXIST))?;
    trial.client.rename(trial.node, ["a", "b"], 0)?;
    trial.expect_content("b", "first")?;
    expect(trial.client.look_up(trial.node, "a").err(), Some(Errno::NOENT))?;
    trial.file("a", "third")?;
    match trial.client.rename(trial.node, ["a", "b"], rename_flag::EXCHANGE) {
        // Not every file system can.
        Err(Errno::INVAL | Errno::OPNOTSUPP) => trial.expect_content("a", "third"),
        swapped => swapped.map(|()| trial.expect_content("a", "first").and(trial.expect_content("b", "third")))?,
    }
}

fn links(trial: &mut Trial<'_, impl Read + Write>) -> Result<()> {
    let file = trial.file("file", "content")?;
    trial.client.ask(opcode::LINK, trial.node, &[file.as_bytes(), &name("hard")])?;
    expect(fs::metadata(trial.path.join("hard"))?.ino(), fs::metadata(trial.path.join("file"))?.ino())?;
    let link: EntryOut = parse(trial.client.ask(opcode::SYMLINK, trial.node, &[&name("soft"), &name("file")])?)?;
    expect(&trial.client.ask(opcode::READLINK, link.node, &[])?[..], b"file")?;
    trial.expect_content("soft", "content")?;
    trial.client.ask(opcode::UNLINK, trial.node, &[&name("soft")])?;
    trial.expect_content("file", "content")
}

fn folders(trial: &mut Trial<'_, impl Read + Write>) -> Result<()> {
    let made = trial.client.ask(opcode::MKDIR, trial.node, &[[0o755_u32, 0].as_bytes(), &name("sub")])?;
    let sub = parse::<EntryOut>(made)?.node;
    trial.client.create(sub, "file", WRONLY)?;
    expect(trial.client.ask(opcode::RMDIR, trial.node, &[&name("sub")]), Err(Errno::NOTEMPTY))?;
    trial.client.ask(opcode::UNLINK, sub, &[&name("file")])?;
    trial.client.ask(opcode::RMDIR, trial.node, &[&name("sub")])?;
    expect(fs::read_dir(&trial.path)?.count(), 0)
}

/// In several replies.
fn listing(trial: &mut Trial<'_, impl Read + Write>) -> Result<()> {
    let mut missing = BTreeSet::from_iter((0..60).map(|number| format!("entry-{number}")));
    missing.iter().try_for_each(|name| fs::write(trial.path.join(name), ""))?;
    let mut request = Transfer { size: 4096, ..Transfer::default() };
    for _ in 0..missing.len() {
        let reply = trial.client.ask(opcode::READDIRPLUS, trial.node, &[request.as_bytes()])?;
        let mut rest = &reply[..];
        while let Some(Ok((entry, after))) = rest.get(size_of::<EntryOut>()..).map(Dirent::read_from_prefix) {
            let length = entry.name_length as usize;
            let name = String::from_utf8_lossy(after.get(..length).context("an entry is cut short")?);
            ensure!(name.starts_with('.') || missing.remove(&*name), "{name:?} is listed twice, or is not there");
            request.offset = entry.next_offset;
            rest = after.get(length.next_multiple_of(8)..).unwrap_or_default();
        }
        if reply.is_empty() {
            break;
        }
    }
    expect(missing.len(), 0)
}

/// Where the host ignores case, holds and history need the one spelling that it has.
fn spelling(trial: &mut Trial<'_, impl Read + Write>) -> Result<()> {
    let path = trial.path.join("NAME");
    trial.file("Name", "")?;
    let found = crate::RootedDirs::at(&trial.path)?.spelling_of(&path).filter(|_| path.exists());
    expect(found, path.exists().then(|| trial.path.join("Name")))
}

/// Linux's `SEEK_DATA` is Darwin's `SEEK_HOLE`. A file system may know of no holes but the end.
fn holes(trial: &mut Trial<'_, impl Read + Write>) -> Result<()> {
    const LENGTH: u64 = 16 << 10;
    let file = trial.file("file", &"x".repeat(LENGTH as usize))?;
    for (whence, wanted) in [(whence::DATA, 0), (whence::HOLE, LENGTH)] {
        let found = trial.client.ask(opcode::LSEEK, file, &[SeekIn { whence, ..SeekIn::default() }.as_bytes()])?;
        expect(parse::<u64>(found)?, wanted)?;
    }
    let mode = fallocate_flag::PUNCH_HOLE | fallocate_flag::KEEP_SIZE;
    let punch = FallocateIn { offset: 4096, length: 4096, mode, ..FallocateIn::default() };
    let wanted = match trial.client.ask(opcode::FALLOCATE, file, &[punch.as_bytes()]) {
        Err(Errno::OPNOTSUPP) => b"xx",
        punched => punched.map(|_| b"\0x")?,
    };
    let mut edge = [1; 2];
    fs::File::open(trial.path.join("file"))?.read_exact_at(&mut edge, 8191)?;
    expect(&edge, wanted)
}

fn sync_and_statfs(trial: &mut Trial<'_, impl Read + Write>) -> Result<()> {
    let file = trial.client.create(trial.node, "file", WRONLY)?;
    trial.client.write(file, 0, WRONLY, b"content")?;
    trial.client.ask(opcode::FSYNC, file, &[&[0; 16]])?;
    trial.client.ask(opcode::FSYNCDIR, trial.node, &[&[0; 16]])?;
    let disk: StatfsOut = parse(trial.client.ask(opcode::STATFS, trial.node, &[])?)?;
    ensure!(disk.fragment_size > 0 && disk.name_length >= 14, "it describes the disk as {disk:?}");
    Ok(())
}

//! Copies disks and memory without filling their holes.

pub use crate::os::sparse::can_reflink;

use crate::os::sparse::{copy_in_kernel, punch_hole, reflink};
use anyhow::{Context, Result};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use sbx_base::disk_reserve;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

const GRAIN: usize = 4096;
/// Others write to the host's disk too, so a long copy looks at the reserve again after this many bytes.
const MAX_EXTENT: u64 = 64 << 20;
const BUFFER: usize = 64 * GRAIN;

/// The first run of data at or after `from`.
fn next_extent(source: &File, from: u64) -> io::Result<Option<Range<u64>>> {
    // macOS skips the data that an offset is in the middle of, so data is only sought from a hole.
    let find = || match seek(source, SeekFrom::Hole(from))? {
        end if end > from => Ok(from..end),
        _ => {
            let start = seek(source, SeekFrom::Data(from))?;
            Ok(start..seek(source, SeekFrom::Hole(start))?)
        }
    };
    match find() {
        Ok(extent) if !extent.is_empty() => Ok(Some(extent)),
        Err(Errno::NXIO) => Ok(None),
        // A file system that cannot tell, such as HFS+, has only data.
        Ok(_) | Err(Errno::INVAL | Errno::NOTTY | Errno::NOTSUP) => {
            Ok(Some(from..source.metadata()?.len()).filter(|rest| !rest.is_empty()))
        }
        Err(error) => Err(error.into()),
    }
}

fn each_extent(source: &File, mut work: impl FnMut(Range<u64>) -> Result<()>) -> Result<()> {
    if cfg!(target_os = "macos") {
        // APFS may report a hole where data has yet to be written out.
        rustix::fs::fsync(source)?;
    }
    let mut position = 0;
    while let Some(extent) = next_extent(source, position)? {
        position = extent.end;
        for from in extent.step_by(MAX_EXTENT as usize) {
            work(from..position.min(from + MAX_EXTENT))?;
        }
    }
    Ok(())
}

/// Reads `extent` through `buffer`, and gives `work` each part with its offset.
fn each_chunk(
    source: &File,
    extent: Range<u64>,
    buffer: &mut [u8],
    mut work: impl FnMut(&[u8], u64) -> io::Result<()>,
) -> Result<()> {
    for start in extent.clone().step_by(buffer.len()) {
        let length = buffer.len().min((extent.end - start) as usize);
        source.read_exact_at(&mut buffer[..length], start).context("cannot read all of the file")?;
        work(&buffer[..length], start)?;
    }
    Ok(())
}

/// What a file takes of its disk.
pub fn allocated(file: &File) -> io::Result<u64> {
    Ok(file.metadata()?.blocks() * 512)
}

/// `before_extent` is told the length of each. It relies on neither file's offset, which a VM may share and move.
fn copy_extents(source: &File, target: &File, before_extent: impl Fn(u64) -> Result<()>) -> Result<()> {
    let mut buffer = vec![0; BUFFER];
    each_extent(source, |extent| {
        before_extent(extent.end - extent.start)?;
        let rest = copy_in_kernel(source, target, extent);
        each_chunk(source, rest, &mut buffer, |chunk, start| target.write_all_at(chunk, start))
    })
}

/// `target` is as long as `source`, and all holes. Where the file system can, the two share their blocks.
pub fn fill(source: &File, target: &File) -> Result<()> {
    copy_extents(source, target, |_| Ok(()))
}

/// Makes it all holes, and this long. It may be shorter meanwhile.
pub fn clear(file: &File, length: u64) -> io::Result<()> {
    // ext4 would write a file out at once if it were truncated or renamed over, and that takes longer than the copy.
    if punch_hole(file, 0, length).is_err() {
        file.set_len(0)?;
    }
    file.set_len(length)
}

/// Like [`fill`], whatever `target` held.
pub fn overwrite(source: &File, target: &File) -> Result<()> {
    clear(target, source.metadata()?.len())?;
    fill(source, target)
}

/// Makes a hole of each aligned block that equals `filler`.
pub fn punch_out(file: &File, filler: &[u8]) -> Result<()> {
    let size = filler.len() as u64;
    let mut block = vec![0; filler.len()];
    each_extent(file, |extent| {
        for start in (extent.start.div_ceil(size)..extent.end / size).map(|number| number * size) {
            file.read_exact_at(&mut block, start)?;
            if block == filler {
                punch_hole(file, start, size)?;
            }
        }
        Ok(())
    })
}

/// Like [`copy`], and zeros become holes too.
pub fn copy_without_zeros(source: &File, to: &Path) -> Result<()> {
    let target = File::create_new(to)?;
    let mut buffer = vec![0; BUFFER];
    disk_reserve::check(&target, allocated(source)?)?;
    target.set_len(source.metadata()?.len())?;
    let mut unchecked = 0;
    each_extent(source, |extent| {
        unchecked += extent.end - extent.start;
        if unchecked >= MAX_EXTENT {
            disk_reserve::check(&target, std::mem::take(&mut unchecked))?;
        }
        each_chunk(source, extent, &mut buffer, |chunk, start| {
            let has_data = Vec::from_iter(chunk.chunks(GRAIN).map(|grain| *grain != [0; GRAIN][..grain.len()]));
            let mut done = 0;
            for run in has_data.chunk_by(PartialEq::eq) {
                let end = chunk.len().min(done + run.len() * GRAIN);
                if run[0] {
                    target.write_all_at(&chunk[done..end], start + done as u64)?;
                }
                done = end;
            }
            Ok(())
        })
    })?;
    Ok(target.sync_all()?)
}

/// It keeps the reserve of the host's disk free.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    let attempt = || -> Result<()> {
        let source = File::open(from)?;
        // A reflink takes no room.
        if let Ok(target) = reflink(&source, to) {
            return Ok(target.sync_all()?);
        }
        let target = File::create_new(to)?;
        disk_reserve::check(&target, allocated(&source)?)?;
        target.set_len(source.metadata()?.len())?;
        copy_extents(&source, &target, |length| disk_reserve::check(&target, length))?;
        Ok(target.sync_all()?)
    };
    attempt().with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, SeekFrom};
    use std::os::unix::fs::{FileExt, MetadataExt};

    /// A VM seeks to the end of its disk while that is being filled.
    #[test]
    fn a_copy_shares_no_offset_with_the_other_users_of_its_target() {
        let source = tempfile::tempfile().unwrap();
        let target = tempfile::tempfile().unwrap();
        let places = [0, 1 << 20, 2 << 20];
        for place in places {
            source.write_all_at(&[7; 4096], place).unwrap();
        }
        target.set_len(4 << 20).unwrap();
        let seek_to_end = |_| Ok((&target).seek(SeekFrom::End(0)).map(drop)?);
        super::copy_extents(&source, &target, seek_to_end).unwrap();
        assert_eq!((&target).stream_position().unwrap(), 4 << 20);
        assert_eq!(target.metadata().unwrap().len(), 4 << 20);
        for place in places {
            let mut block = [0; 4096];
            target.read_exact_at(&mut block, place).unwrap();
            assert_eq!(block, [7; 4096]);
        }
    }

    #[test]
    fn a_copy_never_replaces_a_file() {
        let folder = tempfile::tempdir().unwrap();
        let [from, to] = ["from", "to"].map(|name| folder.path().join(name));
        std::fs::write(&from, "new").and(std::fs::write(&to, "old")).unwrap();
        assert!(super::copy(&from, &to).is_err());
        assert_eq!(std::fs::read(to).unwrap(), b"old");
    }

    #[test]
    fn a_file_on_another_file_system_is_filled_too() {
        let content = Vec::from_iter((0..super::BUFFER + 5).map(|index| (index % 251) as u8));
        let source = crate::memory::file("test", &content).unwrap();
        let target = tempfile::tempfile().unwrap();
        super::overwrite(&source, &target).unwrap();
        let mut copied = vec![0; content.len()];
        target.read_exact_at(&mut copied, 0).unwrap();
        assert!(copied == content);
    }

    #[test]
    fn only_whole_blocks_of_filler_are_punched_out() {
        let file = tempfile::tempfile().unwrap();
        let mut left = [0; 3 * 4096];
        file.write_all_at(&[7; 3 * 4096 - 2], 1).and(file.write_all_at(&[8], 3 * 4096 - 1)).unwrap();
        super::punch_out(&file, &[7; 4096]).unwrap();
        file.read_exact_at(&mut left, 0).unwrap();
        assert_eq!([left[4095], left[4096], left[8191], left[8192]], [7, 0, 0, 7]);
    }

    #[test]
    fn copy_has_the_same_bytes_and_keeps_its_holes() {
        let folder = tempfile::tempdir().unwrap();
        let from = folder.path().join("from");
        let to = folder.path().join("to");
        let file = std::fs::File::create(&from).unwrap();
        file.set_len(32 << 20).unwrap();
        file.write_all_at(b"one", 5000).unwrap();
        file.write_all_at(b"two", 20 << 20).unwrap();
        super::copy(&from, &to).unwrap();
        assert!(std::fs::read(&from).unwrap() == std::fs::read(&to).unwrap());
        assert!(to.metadata().unwrap().blocks() * 512 < 8 << 20);

        file.write_all_at(&[0; 3 << 12], 8192).and(file.write_all_at(b"three", 5 << 12)).unwrap();
        let copy = folder.path().join("squeezed");
        super::copy_without_zeros(&std::fs::File::open(&from).unwrap(), &copy).unwrap();
        assert!(std::fs::read(&from).unwrap() == std::fs::read(copy).unwrap());

        let used = std::fs::File::options().write(true).open(&to).unwrap();
        used.write_all_at(b"stale", 10 << 20).unwrap();
        super::overwrite(&std::fs::File::open(&from).unwrap(), &used).unwrap();
        assert!(std::fs::read(&from).unwrap() == std::fs::read(&to).unwrap());
    }
}

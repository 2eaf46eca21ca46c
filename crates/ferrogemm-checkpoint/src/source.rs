//! A file as it was when its header was read.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{self, Path, PathBuf};
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The longest tick of the clock that Linux stamps files with.
const CLOCK_TICK: Duration = Duration::from_millis(10);

/// Each read opens the file anew, since a model may have more shards than a process has
/// descriptors.
#[derive(Debug)]
pub(crate) struct Source {
    /// Absolute, so that the working folder may change.
    path: PathBuf,
    stamp: Stamp,
}

#[derive(Debug)]
struct Stamp {
    /// Without its device, whose number changes when a network file system is mounted again.
    inode: u64,
    bytes: u64,
    modified: [i64; 2],
    /// Unlike `modified`, no copying tool can set this back.
    changed: [i64; 2],
    /// Links, permissions and owners, which move `changed` too.
    attributes: [u64; 4],
}

impl Stamp {
    fn of(file: &Metadata) -> Self {
        Self {
            inode: file.ino(),
            bytes: file.len(),
            modified: [file.mtime(), file.mtime_nsec()],
            changed: [file.ctime(), file.ctime_nsec()],
            attributes: [file.nlink(), file.mode().into(), file.uid().into(), file.gid().into()],
        }
    }

    fn has_content_of(&self, earlier: &Self) -> bool {
        let content = |stamp: &Self| (stamp.inode, stamp.bytes, stamp.modified);
        content(self) == content(earlier)
            && (self.changed == earlier.changed || self.attributes != earlier.attributes)
    }
}

impl Source {
    pub fn new(path: &Path, metadata: &Metadata) -> io::Result<Self> {
        Ok(Self { path: path::absolute(path)?, stamp: Stamp::of(metadata) })
    }

    /// Waits, if the file is brand new, until another write would get another stamp.
    pub fn settle(&self) {
        let [seconds, nanoseconds] = self.stamp.changed.map(|part| part.max(0) as u64);
        let changed = Duration::from_secs(seconds) + Duration::from_nanos(nanoseconds);
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        if let Some(age) = now.checked_sub(changed).filter(|age| *age < CLOCK_TICK) {
            thread::sleep(CLOCK_TICK - age);
        }
    }

    /// Fills each run from its position, with one opening for them all.
    pub fn read<'a>(&self, runs: impl IntoIterator<Item = (u64, &'a mut [u8])>) -> io::Result<()> {
        // Looking first keeps us from waiting on a pipe that has taken the name.
        self.check(&fs::metadata(&self.path)?)?;
        let file = File::open(&self.path)?;
        let outcome = runs.into_iter().try_for_each(|(at, bytes)| file.read_exact_at(bytes, at));
        self.check(&file.metadata()?).and(outcome)
    }

    fn check(&self, metadata: &Metadata) -> io::Result<()> {
        let now = Stamp::of(metadata);
        if now.inode == self.stamp.inode && now.bytes < self.stamp.bytes {
            Err(io::Error::other("the file was truncated while it was open"))
        } else if !now.has_content_of(&self.stamp) {
            Err(io::Error::other("the file was changed or replaced while it was open"))
        } else {
            Ok(())
        }
    }
}

//! Compiled kernels on disk. Nothing depends on the cache: whatever goes wrong is a miss.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use super::entry::Key;
use super::environment::{cache_folder, path_from};
use super::{Artifact, entry};

const FOLDER_BYTES: u64 = 512 << 20;
const ENTRY_BYTES: u64 = 64 << 20;
const ENTRY_SUFFIX: &str = ".kernel";
const PARTIAL_SUFFIX: &str = ".partial";

static CHOSEN_FOLDER: Mutex<Option<PathBuf>> = Mutex::new(None);

/// Overrides the environment's choice of folder from the next compile on, or with `None` ends that.
pub fn set_cache_folder(folder: Option<PathBuf>) {
    *CHOSEN_FOLDER.lock().unwrap_or_else(PoisonError::into_inner) = folder;
}

/// A folder of compiled kernels, which other processes and other files may share.
#[derive(Clone, Debug)]
pub struct DiskCache {
    folder: PathBuf,
    limit_bytes: u64,
}

/// One of the cache's files.
#[derive(Clone, Debug)]
pub struct CachedKernel {
    /// Where it is.
    pub path: PathBuf,
    /// Its size.
    pub bytes: u64,
    /// When it was last written or read.
    pub last_used: SystemTime,
    key: Key,
}

impl CachedKernel {
    /// What the file holds, unless it is damaged or unfinished.
    pub fn read(&self) -> Option<Artifact> {
        read_entry(&self.path, &self.key)
    }
}

impl DiskCache {
    /// The cache that a compile would use now, or `None` if nothing names a folder.
    pub fn current() -> Option<Self> {
        let chosen = CHOSEN_FOLDER.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let folder = chosen.or_else(cache_folder).or_else(|| {
            let absolute = |variable| path_from(variable).filter(|path| path.is_absolute());
            let in_home = || Some(absolute("HOME")?.join(".cache"));
            Some(absolute("XDG_CACHE_HOME").or_else(in_home)?.join("ferrogemm"))
        })?;
        Some(Self { folder, limit_bytes: FOLDER_BYTES })
    }

    /// The folder, which need not exist yet.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The cache's own files, most recently used first.
    pub fn entries(&self) -> io::Result<Vec<CachedKernel>> {
        let listing = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            listing => listing?,
        };
        let describe = |file: fs::DirEntry| {
            let key = key_in_name(file.file_name().to_str()?)?;
            let metadata = file.metadata().ok().filter(fs::Metadata::is_file)?;
            let last_used = metadata.modified().ok()?;
            Some(CachedKernel { path: file.path(), bytes: metadata.len(), last_used, key })
        };
        let mut entries: Vec<_> = listing.flatten().filter_map(describe).collect();
        entries.sort_by_key(|entry| Reverse(entry.last_used));
        Ok(entries)
    }

    /// Removes the cache's own files, and nothing else. Returns how many there were.
    pub fn clear(&self) -> io::Result<usize> {
        let entries = self.entries()?;
        entries.iter().try_for_each(|entry| remove(&entry.path))?;
        Ok(entries.len())
    }

    /// Finds out whether entries can be written, by making an empty one.
    pub fn check_writable(&self) -> io::Result<()> {
        remove(&self.create_partial(&Key(blake3::hash(&[])))?.0)
    }

    pub(super) fn load(&self, key: &Key) -> Option<Artifact> {
        let path = self.path_of(key);
        let artifact = read_entry(&path, key)?;
        // In a read-only cache the order of eviction does not matter.
        let _ = File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
        Some(artifact)
    }

    pub(super) fn store(&self, key: &Key, artifact: &Artifact) -> io::Result<()> {
        let (partial, mut file) = self.create_partial(key)?;
        let written = file.write_all(&entry::encode(key, artifact));
        drop(file);
        if let Err(error) = written.and_then(|()| fs::rename(&partial, self.path_of(key))) {
            return remove(&partial).and(Err(error));
        }
        self.evict()
    }

    fn path_of(&self, key: &Key) -> PathBuf {
        self.folder.join(format!("{}{ENTRY_SUFFIX}", key.0))
    }

    fn create_partial(&self, key: &Key) -> io::Result<(PathBuf, File)> {
        fs::create_dir_all(&self.folder)?;
        // Process ids alone repeat across containers, and forked processes share the random seed.
        let nonce = RandomState::new().hash_one(std::process::id());
        let path = self.folder.join(format!("{}.{nonce:016x}{PARTIAL_SUFFIX}", key.0));
        File::create_new(&path).map(|file| (path, file))
    }

    /// Removes the least recently used files that are over the limit, leftovers included.
    fn evict(&self) -> io::Result<()> {
        let mut total = 0_u64;
        for entry in self.entries()? {
            total = total.saturating_add(entry.bytes.min(ENTRY_BYTES));
            if total > self.limit_bytes || entry.bytes > ENTRY_BYTES {
                remove(&entry.path)?;
            }
        }
        Ok(())
    }
}

fn key_in_name(name: &str) -> Option<Key> {
    let partial = || Some(name.strip_suffix(PARTIAL_SUFFIX)?.split_once('.')?.0);
    name.strip_suffix(ENTRY_SUFFIX).or_else(partial)?.parse().ok().map(Key)
}

fn read_entry(path: &Path, key: &Key) -> Option<Artifact> {
    // Opening a pipe would block.
    if !path.is_file() {
        return None;
    }
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(ENTRY_BYTES).read_to_end(&mut bytes).ok()?;
    entry::decode(key, &bytes)
}

/// Another process may have been quicker.
fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

#[cfg(test)]
mod tests;

//! A folder that takes its name only once it is complete.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::checkpoint::CONFIG_FILE;
use crate::error::At;
use crate::{Error, Result};

/// A hidden sibling of the target. It is removed on failure, and by the next try after a kill.
pub(super) struct Staging {
    pub path: PathBuf,
    target: PathBuf,
    /// Locked, so that a second writer can tell a live folder from an abandoned one.
    lock: Option<File>,
}

impl Staging {
    pub fn new(asked: &Path) -> Result<Self> {
        let target = asked.canonicalize().or_else(|_| std::path::absolute(asked)).at(asked)?;
        let (Some(parent), Some(name)) = (target.parent(), target.file_name()) else {
            return Err(Error::new(asked, "expected the name of a new folder"));
        };
        fs::create_dir_all(parent).at(parent)?;
        if let Ok(existing) = target.symlink_metadata() {
            if !existing.is_dir() || fs::read_dir(&target).at(asked)?.next().is_some() {
                return Err(Error::new(asked, "this exists. Name a new or empty folder"));
            } else if existing.dev() != parent.metadata().at(parent)?.dev() {
                return Err(Error::new(asked, "this is a mount point. Name a folder inside it"));
            }
        }
        let path = parent.join(OsString::from_iter([".".as_ref(), name, ".partial".as_ref()]));
        let is_new = match fs::create_dir(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => false,
            created => created.map(|()| true).at(&path)?,
        };
        if !path.symlink_metadata().at(&path)?.is_dir() {
            return Err(Error::new(&path, "this is in the way"));
        }
        let lock = File::open(&path).at(&path)?;
        match lock.try_lock() {
            Ok(()) => empty(&path).at(&path)?,
            // Some network file systems have no locks.
            Err(TryLockError::Error(_)) if is_new => {}
            Err(_) => return Err(Error::new(&path, "another conversion is using this folder")),
        }
        Ok(Self { path, target, lock: Some(lock) })
    }

    pub fn publish(mut self) -> Result<()> {
        synchronize(&self.path).at(&self.path)?;
        if self.target.is_dir() {
            return self.fill_target().at(&self.target);
        }
        fs::rename(&self.path, &self.target).at(&self.target)?;
        self.lock = None;
        Ok(())
    }

    /// A folder that exists keeps its identity, since a shell may be in it.
    fn fill_target(&self) -> io::Result<()> {
        if fs::read_dir(&self.target)?.next().is_some() {
            return Err(io::ErrorKind::DirectoryNotEmpty.into());
        }
        let names = fs::read_dir(&self.path)?.map(|entry| Ok(entry?.file_name()));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        // No loader takes a folder for a model before it has a config.
        names.sort_by_key(|name| name == CONFIG_FILE);
        let shift = |name, from: &Path, to: &Path| fs::rename(from.join(name), to.join(name));
        for (count, name) in names.iter().enumerate() {
            if let Err(error) = shift(name, &self.path, &self.target) {
                names[..count].iter().for_each(|name| _ = shift(name, &self.target, &self.path));
                return Err(error);
            }
        }
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if self.lock.is_some() {
            // The failure that led here is the one to report.
            let _ = fs::remove_dir_all(&self.path);
        }
    }
}

fn empty(folder: &Path) -> io::Result<()> {
    fs::read_dir(folder)?.try_for_each(|entry| {
        let entry = entry?;
        let remove = if entry.file_type()?.is_dir() { fs::remove_dir_all } else { fs::remove_file };
        remove(entry.path())
    })
}

/// Without this, a power cut could leave the new name on files that are still empty.
fn synchronize(folder: &Path) -> io::Result<()> {
    fs::read_dir(folder)?.try_for_each(|entry| {
        let path = entry?.path();
        if path.is_dir() { synchronize(&path) } else { File::open(path)?.sync_all() }
    })
}

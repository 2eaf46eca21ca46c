//! Appends traces so that an interruption loses none.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::Value;

use crate::Result;
use crate::files::{Fragment, about, path_step};
use crate::schema::Definition;

pub struct Journal {
    traces: PathBuf,
    _lock: File,
}

impl Journal {
    /// Two runs in one folder would repeat each other's work, and spoil each other's timings.
    pub fn lock(root: &Path) -> Result<Self> {
        let lock = File::open(root).map_err(about(root))?;
        // A file system without locks is no reason to refuse.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(format!("another run is using {}", root.display()).into());
        }
        Ok(Self { traces: root.join("traces"), _lock: lock })
    }

    /// Moves half a line out of a file, which flashinfer-bench could not load with it.
    pub fn set_aside(&self, fragment: &Fragment) -> Result<PathBuf> {
        let path = &fragment.place.file;
        let aside = path.with_extension("cut");
        let move_it = || {
            let mut file = File::options().read(true).write(true).open(path)?;
            let mut bytes = Vec::new();
            file.seek(SeekFrom::Start(fragment.offset))?;
            file.read_to_end(&mut bytes)?;
            append_line(&aside, &bytes)?;
            file.set_len(fragment.offset)
        };
        move_it().map_err(about(path))?;
        Ok(aside)
    }

    pub fn append(&self, definition: &Definition, trace: &Value) -> Result<()> {
        let folder = self.traces.join(path_step(&definition.op_type));
        fs::create_dir_all(&folder).map_err(about(&folder))?;
        let path = folder.join(path_step(&definition.name) + ".jsonl");
        Ok(append_line(&path, trace.to_string().as_bytes()).map_err(about(&path))?)
    }
}

fn append_line(path: &Path, line: &[u8]) -> io::Result<()> {
    let mut file = File::options().create(true).read(true).append(true).open(path)?;
    let length = file.metadata()?.len();
    let mut last = [b'\n'];
    if length > 0 {
        file.read_exact_at(&mut last, length - 1)?;
    }
    let start: &[u8] = if last == [b'\n'] { b"" } else { b"\n" };
    // A full disk must not leave half a line.
    file.write_all(&[start, line, b"\n"].concat()).inspect_err(|_| _ = file.set_len(length))?;
    file.sync_data()
}

pub fn now() -> String {
    timestamp(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs())
}

/// ISO 8601, in UTC.
fn timestamp(seconds: u64) -> String {
    let (mut days, mut year, mut month) = (seconds / 86_400, 1970, 1);
    loop {
        let is_leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
        let length = match month {
            2 => 28 + u64::from(is_leap),
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        };
        if days < length {
            break;
        }
        (days, year, month) = (days - length, year + month / 12, month % 12 + 1);
    }
    let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    format!("{year}-{month:02}-{:02}T{hour:02}:{minute:02}:{second:02}+00:00", days + 1)
}

#[cfg(test)]
mod tests {
    #[test]
    fn timestamps_follow_the_calendar() {
        assert_eq!(super::timestamp(951_868_799), "2000-02-29T23:59:59+00:00");
        assert_eq!(super::timestamp(4_107_542_400), "2100-03-01T00:00:00+00:00");
    }
}

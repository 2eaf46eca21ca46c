//! `ferrogemm cache`.

use std::io::{self, Write};

use ferrogemm::internals::{CachedKernel, DiskCache};

use crate::Result;

pub const NO_FOLDER: &str = "there is no cache folder. Set FERROGEMM_CACHE_DIR or HOME";

#[derive(Clone, Copy, clap::Subcommand)]
pub enum Action {
    /// Print the cache's folder
    Path,
    /// List the cached kernels, most recently used first
    List,
    /// Remove the cached kernels, leaving any other files in the folder
    Clear,
}

pub fn run(action: Action, out: &mut impl Write) -> Result<()> {
    let cache = DiskCache::current().ok_or(NO_FOLDER)?;
    let folder = cache.folder().display();
    let in_folder = |error: io::Error| format!("{folder}: {error}");
    match action {
        Action::Path => writeln!(out, "{folder}")?,
        Action::List => {
            let entries = cache.entries().map_err(in_folder)?;
            for entry in &entries {
                let name = entry.read().map_or("(unusable)".into(), |artifact| artifact.name);
                writeln!(out, "{:>6} KiB  {}", entry.bytes.div_ceil(1024), name.escape_debug())?;
            }
            writeln!(out, "{} in {folder}", summary(&entries))?;
        }
        Action::Clear => {
            writeln!(out, "Removed {} from {folder}", kernels(cache.clear().map_err(in_folder)?))?;
        }
    }
    Ok(())
}

pub fn summary(entries: &[CachedKernel]) -> String {
    let bytes: f64 = entries.iter().fold(0.0, |bytes, entry| bytes + entry.bytes as f64);
    format!("{} ({:.1} MiB)", kernels(entries.len()), bytes / f64::from(1 << 20))
}

pub fn kernels(count: usize) -> String {
    format!("{count} kernel{}", if count == 1 { "" } else { "s" })
}

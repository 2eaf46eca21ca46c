//! Finds an NVRTC that suits the driver and knows the card.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};

use super::environment::path_from;
use super::nvrtc::Nvrtc;
use crate::dylib::driver_version;
use crate::{Error, Result};

/// A compute capability, or `None` if any will do.
type Card = Option<(u32, u32)>;

const OLDEST_VERSION: (u32, u32) = (12, 3);
/// Major versions, best first.
const MAJORS: [u32; 2] = [13, 12];
/// Where NVIDIA's wheels put the library, under site-packages.
const WHEEL_FOLDERS: [&str; 2] = ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"];

/// By the capability that each was found for.
static CHOSEN: Mutex<BTreeMap<Card, &Nvrtc>> = Mutex::new(BTreeMap::new());
static HINTS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Names folders to search first. Each may hold the library itself, or be a site-packages folder.
pub fn add_nvrtc_folders(folders: impl IntoIterator<Item = PathBuf>) {
    let folders: Vec<_> = folders.into_iter().collect();
    HINTS.lock().unwrap_or_else(PoisonError::into_inner).extend(folders);
}

/// The first compiler that knows such a card. A failed search is made again by the next call.
pub fn nvrtc(card: Card) -> Result<&'static Nvrtc> {
    let chosen = || CHOSEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(nvrtc) = chosen().get(&card) {
        return Ok(nvrtc);
    }
    let hints = HINTS.lock().unwrap_or_else(PoisonError::into_inner).clone();
    let driver_major = driver_version().ok().map(|version| version.0);
    let found = match path_from("FERROGEMM_NVRTC") {
        Some(path) => try_file(&path, driver_major, card).map_err(|reason| {
            Error::Unavailable(format!("FERROGEMM_NVRTC is {path:?}, but {reason}"))
        }),
        None => first_usable(candidates(hints), driver_major, card),
    }?;
    Ok(chosen().entry(card).or_insert_with(|| Box::leak(Box::new(found))))
}

fn try_file(
    path: &Path,
    driver_major: Option<u32>,
    card: Card,
) -> std::result::Result<Nvrtc, String> {
    let nvrtc = Nvrtc::load(path)?;
    let version @ (major, minor) = nvrtc.version;
    check_version(version, driver_major)?;
    match card.filter(|&card| !nvrtc.knows(card)) {
        Some(card) => Err(format!("version {major}.{minor} does not know sm_{}{}", card.0, card.1)),
        None => Ok(nvrtc),
    }
}

/// Says why a compiler of this version will not do.
pub(super) fn check_version(
    version @ (major, minor): (u32, u32),
    driver_major: Option<u32>,
) -> std::result::Result<(), String> {
    match driver_major {
        _ if version < OLDEST_VERSION => Err(format!("version {major}.{minor} is too old")),
        Some(driver) if major > driver => {
            Err(format!("a CUDA {driver} driver cannot run the output of version {major}.{minor}"))
        }
        _ => Ok(()),
    }
}

/// Folders that may hold a CUDA toolkit.
pub(super) fn toolkits() -> impl Iterator<Item = PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(path_from);
    named.chain([PathBuf::from("/usr/local/cuda")])
}

fn first_usable(
    candidates: impl Iterator<Item = PathBuf>,
    driver_major: Option<u32>,
    card: Card,
) -> Result<Nvrtc> {
    let mut refusals = String::new();
    for path in candidates {
        match try_file(&path, driver_major, card) {
            Ok(nvrtc) => return Ok(nvrtc),
            Err(reason) if path.exists() => refusals += &format!("\nSkipped {path:?}: {reason}."),
            Err(_) => {}
        }
    }
    let wheel = match driver_major {
        Some(..=12) => "nvidia-cuda-nvrtc-cu12",
        _ => "nvidia-cuda-nvrtc",
    };
    let release = |(major, minor)| format!("NVRTC {major}.{minor} or later");
    let wanted = match card {
        None | Some((..=9, _)) => release(OLDEST_VERSION),
        Some((10 | 12, 0)) => release((12, 8)),
        Some((10, 3) | (12, 1)) => release((12, 9)),
        Some((major, minor)) => format!("An NVRTC that knows sm_{major}{minor}"),
    };
    Err(Error::Unavailable(format!(
        "{wanted} was not found. Run `pip install {wheel} --upgrade`, install the CUDA toolkit, or \
         set FERROGEMM_NVRTC to the path of libnvrtc.so.{refusals}"
    )))
}

/// Files to try, best first. Lazy, so that Python starts only if everything before it fails.
fn candidates(hints: Vec<PathBuf>) -> impl Iterator<Item = PathBuf> {
    let environments = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(path_from);
    let packages = hints
        .into_iter()
        .chain(environments.flat_map(|root| folders_of_environment(&root)))
        .chain(std::iter::once_with(folders_of_python).flatten())
        .chain(std::iter::once_with(folders_of_project).flatten())
        .flat_map(|folder| {
            WHEEL_FOLDERS.map(|wheel| folder.join(wheel)).into_iter().chain([folder])
        });
    let toolkits = toolkits().flat_map(|root| [root.join("lib64"), root.join("lib")]);
    let names = || MAJORS.map(|major| PathBuf::from(format!("libnvrtc.so.{major}")));
    packages
        .chain(toolkits)
        // An empty entry of `sys.path` stands for the working folder, which nobody asked to load from.
        .filter(|folder| !folder.as_os_str().is_empty())
        .flat_map(move |folder| names().map(|name| folder.join(name)))
        .filter(|file| file.is_file())
        .chain(names())
}

/// The site-packages folders of a virtual or conda environment, then its own libraries.
fn folders_of_environment(root: &Path) -> Vec<PathBuf> {
    let libraries = root.join("lib");
    let entries = fs::read_dir(&libraries).into_iter().flatten().flatten();
    let mut folders: Vec<_> = entries
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python"))
        .map(|entry| entry.path().join("site-packages"))
        .collect();
    folders.sort();
    folders.push(libraries);
    folders
}

fn folders_of_python() -> Vec<PathBuf> {
    let output = Command::new("python3")
        .args(["-c", "import sys; print(*sys.path, sep='\\n')"])
        .stdin(Stdio::null())
        .output();
    let listing = output.map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&listing).lines().map(PathBuf::from).collect()
}

/// The `.venv` of the package or workspace that cargo is running. The working folder is not
/// searched: whoever could write there would choose the code that a process loads.
fn folders_of_project() -> Vec<PathBuf> {
    let Some(package) = path_from("CARGO_MANIFEST_DIR") else { return Vec::new() };
    let projects = package.ancestors().filter(|folder| folder.join("Cargo.toml").is_file());
    projects.flat_map(|root| folders_of_environment(&root.join(".venv"))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_compiler_newer_than_the_driver_is_passed_over() {
        let real = nvrtc(None).unwrap();
        let search = |driver_major| {
            let files = [PathBuf::from("/nowhere/libnvrtc.so.13"), real.path.clone()];
            first_usable(files.into_iter(), Some(driver_major), None)
        };
        assert_eq!(search(real.version.0).unwrap().path, real.path);
        let advice = search(real.version.0 - 1).err().unwrap().to_string();
        assert!(advice.contains("pip install nvidia-cuda-nvrtc-cu12"), "{advice}");
    }

    #[test]
    fn a_compiler_that_does_not_know_the_card_is_passed_over() {
        let real = nvrtc(None).unwrap();
        let search = |card| first_usable([real.path.clone()].into_iter(), None, Some(card));
        assert_eq!(search((9, 0)).unwrap().path, real.path);
        let advice = search((99, 1)).err().unwrap().to_string();
        for words in ["An NVRTC that knows sm_991", "pip install", "does not know sm_991"] {
            assert!(advice.contains(words), "{advice}");
        }
        let advice = first_usable([].into_iter(), None, Some((10, 3))).err().unwrap().to_string();
        assert!(advice.starts_with("NVRTC 12.9 or later"), "{advice}");
    }
}

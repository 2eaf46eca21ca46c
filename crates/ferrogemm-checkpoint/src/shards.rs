//! Finds the safetensors files of a folder, and lists their tensors.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;

use crate::error::{At, quoted};
use crate::stored::{self, Stored};
use crate::{Error, Result, json};

pub(crate) const SINGLE_FILE: &str = "model.safetensors";
pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";
/// 250,000 experts' matrices in NVFP4 take about 90.
const INDEX_MEBIBYTES: u64 = 128;

pub(crate) type Tensors = BTreeMap<String, Stored>;

/// Looks in the order that transformers does, and then for files of any name.
pub(crate) fn of_folder(folder: &Path) -> Result<Tensors> {
    let exists = |name| folder.join(name).symlink_metadata().is_ok();
    if exists(SINGLE_FILE) {
        return of_files(&[folder.join(SINGLE_FILE)]);
    } else if exists(INDEX_FILE) {
        return of_index(folder);
    }
    let mut files = visible_children(folder)?;
    files.retain(|path| path.extension().is_some_and(|extension| extension == "safetensors"));
    if files.is_empty() {
        return Err(Error::new(folder, "this folder has no .safetensors file"));
    }
    if let Some(shard) = missing_shard(&files) {
        return Err(Error::new(&folder.join(shard), "this shard is missing"));
    }
    of_files(&files)
}

/// A file that names such as `model-00001-of-00003.safetensors` promise, and `files` lacks.
fn missing_shard(files: &[PathBuf]) -> Option<String> {
    static NUMBERED: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^(.*?)([0-9]+)([-_]of[-_]([0-9]+).*)$").expect("the pattern is sound")
    });
    let mut series = BTreeMap::<_, (usize, BTreeSet<u64>)>::new();
    for name in files.iter().filter_map(|file| file.file_name()?.to_str()) {
        if let Some((_, [start, digits, end, count])) =
            NUMBERED.captures(name).map(|it| it.extract())
            && let (Ok(number), Ok(count)) = (digits.parse(), count.parse::<u64>())
        {
            let (_, numbers) =
                series.entry((start, end, count)).or_insert((digits.len(), [].into()));
            numbers.insert(number);
        }
    }
    series.into_iter().find_map(|((start, end, count), (width, numbers))| {
        // Some tools count from zero.
        let first = u64::from(!numbers.contains(&0));
        let absent = (first..).take(count as usize).find(|number| !numbers.contains(number))?;
        Some(format!("{start}{absent:0width$}{end}"))
    })
}

pub(crate) fn of_files(files: &[PathBuf]) -> Result<Tensors> {
    let mut tensors = Tensors::new();
    for file in files {
        for tensor in stored::read(file)? {
            if let Some(other) = tensors.insert(tensor.name.clone(), tensor) {
                return Err(other.error(format!("it is in {} too", file.display())));
            }
        }
    }
    Ok(tensors)
}

fn of_index(folder: &Path) -> Result<Tensors> {
    let path = &folder.join(INDEX_FILE);
    let index = json::read(path, INDEX_MEBIBYTES).at(path)?;
    let map = index.get("weight_map").and_then(|map| map.as_object());
    let map = map.ok_or("weight_map: expected an object").at(path)?;
    let mut wanted = BTreeMap::<&str, BTreeSet<&str>>::new();
    for (name, file) in map {
        let is_plain = |file: &&str| Path::new(file).file_name().is_some_and(|last| last == *file);
        let Some(file) = file.as_str().filter(is_plain) else {
            let found = file.to_string();
            let problem = format!("expected the name of a file in this folder, got {found:.200}");
            return Err(Error::new(path, problem).about(name));
        };
        wanted.entry(file).or_default().insert(name);
    }
    let mut tensors = Tensors::new();
    for (file, mut names) in wanted {
        let shard = folder.join(file);
        if let Some(name) = names.first().filter(|_| !shard.exists()) {
            let problem = format!("its shard {} is missing", quoted(file));
            return Err(Error::new(path, problem).about(name));
        }
        for tensor in stored::read(&shard)? {
            // The index settles which of two copies counts.
            if names.remove(&*tensor.name) || !map.contains_key(&tensor.name) {
                tensors.insert(tensor.name.clone(), tensor);
            }
        }
        if let Some(name) = names.first() {
            return Err(Error::new(&shard, "the index lists it here, but it is absent").about(name));
        }
    }
    Ok(tensors)
}

/// In order, and without those whose names start with a dot.
pub(crate) fn visible_children(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).at(folder)? {
        let entry = entry.at(folder)?;
        paths.extend(
            (!entry.file_name().as_encoded_bytes().starts_with(b".")).then(|| entry.path()),
        );
    }
    paths.sort();
    Ok(paths)
}

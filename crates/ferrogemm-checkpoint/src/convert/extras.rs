//! The files of a model that are neither weights nor its config, such as the tokenizer's.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::checkpoint::CONFIG_FILE;
use crate::error::At;
use crate::{Result, shards};

const MOST_DEPTH: usize = 3;
/// Weights in any format, and what describes them.
const STALE_ENDINGS: [&str; 17] = [
    ".bin",
    ".ckpt",
    ".gguf",
    ".h5",
    ".index.json",
    ".mlmodel",
    ".msgpack",
    ".onnx",
    ".onnx_data",
    ".ot",
    ".pt",
    ".pth",
    ".safetensors",
    ".tflite",
    "quant_config.json",
    "quantization_config.json",
    "quantize_config.json",
];

/// What to copy and what not to, relative to `root`. Hidden files are in neither list, and links
/// are followed.
pub(super) fn list(root: &Path) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let (mut files, mut others, mut folders) = (Vec::new(), Vec::new(), vec![PathBuf::new()]);
    while let Some(folder) = folders.pop() {
        for path in shards::visible_children(&root.join(&folder))? {
            let name = path.file_name().unwrap_or_default();
            let relative = folder.join(name);
            let is_stale = |ending: &&str| name.as_encoded_bytes().ends_with(ending.as_bytes());
            if path.is_dir() && relative.iter().count() < MOST_DEPTH {
                folders.push(relative);
            } else if path.is_file() && !STALE_ENDINGS.iter().any(is_stale) {
                files.push(relative);
            } else {
                others.push(relative);
            }
        }
    }
    files.retain(|file| file != Path::new(CONFIG_FILE));
    Ok((files, others))
}

/// Unlike `fs::copy`, this does not pass on a cache's read-only permissions.
pub(super) fn copy(from: &Path, to: &Path) -> Result<()> {
    let mut source = File::open(from).at(from)?;
    to.parent().map_or(Ok(()), fs::create_dir_all).at(to)?;
    io::copy(&mut source, &mut File::create(to).at(to)?).map(drop).at(to)
}

//! A checked list of a model's tensors, in which each quantized weight has its scales.

use std::collections::BTreeMap;
use std::path::{self, Path, PathBuf};

use crate::error::At;
use crate::json::{self, Object};
use crate::scheme::Scheme;
use crate::shards::{self, Tensors};
use crate::stored::Stored;
use crate::{Entry, Error, Result, layout};

pub(crate) const CONFIG_FILE: &str = "config.json";

/// The safetensors files of a model. Opening reads their headers, the config, and what settles the
/// shape and format of INT4 weights.
///
/// Reading from a file that has changed since then is an error.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// Absolute, so that the working folder may change.
    pub(crate) folder: PathBuf,
    pub(crate) config: Option<Object>,
    pub(crate) scheme: Scheme,
    entries: BTreeMap<String, Entry>,
}

impl Checkpoint {
    /// Opens a model's folder, or one safetensors file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if path.is_dir() {
            Self::new(path, shards::of_folder(path)?, true)
        } else {
            Self::from_files(&[path.into()])
        }
    }

    /// Opens these shards, under the `config.json` beside the first, if there is one.
    pub fn from_files(files: &[PathBuf]) -> Result<Self> {
        let parent = files.first().and_then(|file| file.parent());
        let folder = parent.filter(|folder| !folder.as_os_str().is_empty());
        let is_whole = !matches!(files, [file] if !file.ends_with(shards::SINGLE_FILE));
        Self::new(folder.unwrap_or(Path::new(".")), shards::of_files(files)?, is_whole)
    }

    fn new(folder: &Path, tensors: Tensors, is_whole: bool) -> Result<Self> {
        let path = &folder.join(CONFIG_FILE);
        let config = path.is_file().then(|| json::read(path, json::CONFIG_MEBIBYTES));
        let config = config.transpose().at(path)?;
        let scheme = Scheme::of(folder, config.as_ref()).map_err(|error| {
            let is_packed = |tensor: &&Stored| !tensor.dtype.is_wide_float();
            let example = tensors.values().filter(is_packed).max_by_key(|tensor| tensor.bytes());
            Error { tensor: example.map(|tensor| tensor.name.clone()), ..error }
        })?;
        let sources = Vec::from_iter(tensors.values().filter_map(|tensor| tensor.source.clone()));
        let entries = layout::entries(tensors, &scheme, is_whole)?;
        sources.iter().for_each(|source| source.settle());
        Ok(Self { folder: path::absolute(folder).at(folder)?, config, scheme, entries })
    }

    /// Whether `config.json` or `hf_quant_config.json` says that weights are quantized.
    #[doc(hidden)]
    pub fn has_scheme(&self) -> bool {
        self.scheme.is_declared
    }

    /// In order of name. Scales are not listed apart from their weights.
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    /// The entry with this name.
    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.entries.get(name)
    }
}

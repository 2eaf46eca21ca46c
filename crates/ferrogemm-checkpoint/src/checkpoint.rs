//! A checked list of a model's tensors, in which each FP8 weight has its scales.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::dtype::Dtype;
use crate::error::{At, quoted};
use crate::json::{self, Object};
use crate::scales::{self, Scales};
use crate::scheme::Scheme;
use crate::shards::{self, Tensors};
use crate::stored::Stored;
use crate::{Error, Result};

pub(crate) const CONFIG_FILE: &str = "config.json";

/// The safetensors files of a model. Opening reads only their headers and `config.json`.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub(crate) folder: PathBuf,
    pub(crate) config: Option<Object>,
    pub(crate) scheme: Scheme,
    entries: BTreeMap<String, Entry>,
}

/// A plain tensor, or the E4M3 values of a weight together with its scales.
#[derive(Clone, Debug)]
pub struct Entry {
    pub(crate) stored: Stored,
    scales: Option<Scales>,
}

impl Checkpoint {
    /// Opens a model's folder, or one safetensors file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if path.is_dir() {
            Self::new(path, shards::of_folder(path)?)
        } else {
            Self::from_files(&[path.into()])
        }
    }

    /// Opens these shards, under the `config.json` beside the first, if there is one.
    pub fn from_files(files: &[PathBuf]) -> Result<Self> {
        let parent = files.first().and_then(|file| file.parent());
        let folder = parent.filter(|folder| !folder.as_os_str().is_empty());
        Self::new(folder.unwrap_or(Path::new(".")), shards::of_files(files)?)
    }

    fn new(folder: &Path, mut tensors: Tensors) -> Result<Self> {
        let path = &folder.join(CONFIG_FILE);
        let config = path.is_file().then(|| json::read(path, json::CONFIG_MEBIBYTES));
        let config = config.transpose().at(path)?;
        let scheme =
            config.as_ref().map_or(Ok(Scheme::default()), Scheme::of).map_err(|problem| {
                let is_packed = |tensor: &&Stored| !tensor.dtype.is_wide_float();
                let example =
                    tensors.values().filter(is_packed).max_by_key(|tensor| tensor.bytes());
                Error {
                    tensor: example.map(|tensor| tensor.name.clone()),
                    ..Error::new(path, problem)
                }
            })?;
        let mut entries = BTreeMap::new();
        let is_table = |name: &str| scheme.tables.iter().any(|table| name.contains(&**table));
        let is_fp8 = |tensor: &&Stored| tensor.dtype == Dtype::E4M3 && !is_table(&tensor.name);
        for values in Vec::from_iter(tensors.values().filter(is_fp8).cloned()) {
            tensors.remove(&values.name);
            let scales = Scales::new(&values, take_scales(&values, &mut tensors)?, &scheme.blocks)?;
            entries.insert(values.name.clone(), Entry { stored: values, scales: Some(scales) });
        }
        for (name, stored) in &tensors {
            if let Some(weight) =
                name.strip_suffix("_scale_inv").filter(|name| name.ends_with("weight"))
                && tensors.get(weight).is_none_or(|weight| weight.dtype.is_wide_float())
            {
                return Err(stored.error(format!("there is no FP8 {} to scale", quoted(weight))));
            }
        }
        let plain =
            tensors.into_iter().map(|(name, stored)| (name, Entry { stored, scales: None }));
        entries.extend(plain);
        Ok(Self { folder: folder.into(), config, scheme, entries })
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

fn take_scales(values: &Stored, tensors: &mut Tensors) -> Result<Stored> {
    let mut found = scales::names(&values.name).filter_map(|name| tensors.remove(&name));
    match (found.next(), found.next()) {
        (Some(scales), None) => Ok(scales),
        (Some(one), Some(other)) => {
            let [one, other] = [one, other].map(|scales| quoted(&scales.name));
            Err(values.error(format!("both {one} and {other} could be its scales")))
        }
        _ => {
            let name = quoted(&scales::standard_name(&values.name));
            Err(values.error(format!("its scales are missing: expected {name}")))
        }
    }
}

impl Entry {
    /// Its name in the file.
    pub fn name(&self) -> &str {
        &self.stored.name
    }

    /// The file that holds it.
    pub fn path(&self) -> &Path {
        &self.stored.path
    }

    /// The element type as torch and NumPy call it, such as `bfloat16` or `float8_e4m3fn`.
    pub fn dtype(&self) -> &'static str {
        self.stored.dtype.torch_name
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.stored.shape
    }

    /// The size of its elements together.
    pub fn bytes(&self) -> usize {
        self.stored.bytes()
    }

    /// Present for FP8 weights.
    pub fn scales(&self) -> Option<&Scales> {
        self.scales.as_ref()
    }

    /// Fills `bytes`, which has [`Entry::bytes`] of them, with row-major, little-endian elements.
    pub fn read_into(&self, bytes: &mut [u8]) -> Result<()> {
        if bytes.len() != self.bytes() {
            let sizes = format!("{} bytes, got {}", self.bytes(), bytes.len());
            return Err(self.stored.error(format!("expected a buffer of {sizes}")));
        }
        self.stored.read_into(0, bytes)
    }
}

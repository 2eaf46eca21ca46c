//! The header of a safetensors file, for checkpoints and for the stored inputs of traces.
//!
//! Reading one judges no tensor: a checkpoint needs them all to be sound, and a trace only one.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;

use serde_json::Value;

use crate::json;

pub(crate) const LENGTH_BYTES: u64 = 8;
pub(crate) const METADATA: &str = "__metadata__";
pub(crate) const MOST_TENSORS: usize = 250_000;

pub struct Header {
    text: String,
    /// Each is parsed when it is asked for, since all at once would take 30 times the memory.
    records: BTreeMap<String, Range<usize>>,
    pub(crate) data_start: u64,
    /// Of the very file that was read.
    pub(crate) metadata: Metadata,
}

/// What a header says of one tensor. Absent fields are null.
#[derive(Default)]
pub struct Record {
    pub dtype: Value,
    pub shape: Value,
    pub(crate) data_offsets: Value,
}

#[derive(Debug)]
pub enum HeaderError {
    Io(io::Error),
    NotRegularFile,
    LfsPointer,
    TooLong { most_bytes: u64 },
    Truncated,
    Malformed(String),
}

impl Header {
    /// A header of more than `most_bytes` is refused unread.
    pub fn read(path: &Path, most_bytes: u64) -> Result<Self, HeaderError> {
        // Opening a pipe would wait for a writer.
        if !fs::metadata(path)?.is_file() {
            return Err(HeaderError::NotRegularFile);
        }
        let mut file = File::open(path)?;
        let metadata = file.metadata()?;
        let rest = metadata.len().checked_sub(LENGTH_BYTES).ok_or(HeaderError::Truncated)?;
        let mut prefix = [0; LENGTH_BYTES as usize];
        file.read_exact(&mut prefix)?;
        let length = u64::from_le_bytes(prefix);
        if &prefix == b"version " {
            return Err(HeaderError::LfsPointer);
        } else if length > most_bytes {
            return Err(HeaderError::TooLong { most_bytes });
        } else if length > rest {
            return Err(HeaderError::Truncated);
        }
        let text = io::read_to_string(file.take(length))
            .map_err(|error| HeaderError::Malformed(error.to_string()))?;
        let members = json::members(&text, MOST_TENSORS).map_err(HeaderError::Malformed)?;
        let records = BTreeMap::from_iter(members);
        Ok(Self { text, records, data_start: LENGTH_BYTES + length, metadata })
    }

    pub fn record(&self, name: &str) -> Option<Record> {
        self.records.get(name).map(|span| Record::new(&self.text[span.clone()]).unwrap_or_default())
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = (&str, Result<Record, String>)> {
        let tensors = self.records.iter().filter(|(name, _)| *name != METADATA);
        tensors.map(|(name, span)| (name.as_str(), Record::new(&self.text[span.clone()])))
    }

    /// Where in the file a tensor starts, if it has this many bytes and the file holds them all.
    pub fn locate(&self, record: &Record, bytes: u64) -> Option<u64> {
        let offset = self.data_start.checked_add(record.start_of(bytes)?)?;
        (offset.checked_add(bytes)? <= self.metadata.len()).then_some(offset)
    }
}

impl Record {
    fn new(text: &str) -> Result<Self, String> {
        let mut fields = json::parse(text)?;
        let [dtype, shape, data_offsets] = ["dtype", "shape", "data_offsets"]
            .map(|name| fields.swap_remove(name).unwrap_or_default());
        Ok(Self { dtype, shape, data_offsets })
    }

    /// How far past the header the tensor starts, if it has this many bytes.
    pub(crate) fn start_of(&self, bytes: u64) -> Option<u64> {
        let (start, end) = (self.data_offsets[0].as_u64()?, self.data_offsets[1].as_u64()?);
        (end.checked_sub(start)? == bytes).then_some(start)
    }
}

impl From<io::Error> for HeaderError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl Display for HeaderError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Io(error) => error.fmt(f),
            Self::NotRegularFile => f.write_str("not a regular file"),
            Self::LfsPointer => {
                f.write_str("a Git LFS pointer stands in for this file. Run `git lfs pull`")
            }
            Self::TooLong { most_bytes } => {
                let megabytes = most_bytes / 1_000_000;
                write!(f, "not a safetensors file: its header would exceed {megabytes} MB")
            }
            Self::Truncated => f.write_str("the file is truncated before its list of tensors ends"),
            Self::Malformed(problem) => write!(f, "a bad safetensors header: {problem}"),
        }
    }
}

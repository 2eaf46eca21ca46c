//! Finds a workload's stored input in its safetensors file.

use std::fmt;
use std::io::ErrorKind;
use std::path::Path;

use ferrogemm_checkpoint::dtype::Dtype;
use ferrogemm_checkpoint::header::{Header, HeaderError};
use serde_json::json;

use crate::files::{LARGEST_DOCUMENT, NOT_PLAIN};
use crate::schema::DType;

pub enum BlobError {
    /// Not downloaded, which is usual in a checkout of a data set.
    Absent(&'static str),
    Unsound(String),
}

impl fmt::Display for BlobError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Absent(reason) => reason,
            Self::Unsound(reason) => reason,
        })
    }
}

impl From<HeaderError> for BlobError {
    fn from(error: HeaderError) -> Self {
        match error {
            HeaderError::Io(error) if error.kind() == ErrorKind::NotFound => {
                Self::Absent("is missing")
            }
            HeaderError::Io(error) => Self::Unsound(error.to_string()),
            HeaderError::LfsPointer => Self::Absent("is only a Git LFS pointer"),
            HeaderError::NotRegularFile => Self::Unsound(NOT_PLAIN.into()),
            HeaderError::TooLong { .. } | HeaderError::Truncated | HeaderError::Malformed(_) => {
                not_safetensors()
            }
        }
    }
}

fn not_safetensors() -> BlobError {
    BlobError::Unsound("is not a whole safetensors file".into())
}

/// Checks the tensor's type, shape and extent, and returns the offset of its first byte.
pub fn locate(path: &Path, key: &str, dtype: DType, shape: &[u64]) -> Result<u64, BlobError> {
    let header = Header::read(path, LARGEST_DOCUMENT)?;
    let record = header.record(key).ok_or(BlobError::Unsound(format!("has no tensor `{key}`")))?;

    let mut stored_shape = shape.to_vec();
    if let (Dtype::FP4_PAIR, Some(pairs)) = (dtype.stored, stored_shape.last_mut()) {
        *pairs = pairs.saturating_mul(2);
    }
    let expected = [json!(dtype.stored.name), json!(stored_shape)];
    let found = [&record.dtype, &record.shape];
    if found != expected.each_ref() {
        return Err(BlobError::Unsound(format!(
            "holds `{key}` as {} {}, where the definition has {} {}",
            found[0], found[1], expected[0], expected[1]
        )));
    }
    header.locate(&record, dtype.bytes(shape)).ok_or_else(not_safetensors)
}

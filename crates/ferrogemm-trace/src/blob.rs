//! Finds a workload's stored input in its safetensors file.

use std::fmt;
use std::io::{self, Read};
use std::path::Path;

use serde_json::{Value, json};

use crate::files::{self, LARGEST_DOCUMENT};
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

impl From<io::Error> for BlobError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::Absent("is missing"),
            io::ErrorKind::UnexpectedEof => not_safetensors(),
            _ => Self::Unsound(error.to_string()),
        }
    }
}

fn not_safetensors() -> BlobError {
    BlobError::Unsound("is not a whole safetensors file".into())
}

/// Checks the tensor's type, shape and extent, and returns the offset of its first byte.
pub fn locate(path: &Path, key: &str, dtype: DType, shape: &[u64]) -> Result<u64, BlobError> {
    let (mut file, file_bytes) = files::open(path)?;
    let mut start = [0; 8];
    file.read_exact(&mut start)?;
    if &start == b"version " {
        return Err(BlobError::Absent("is only a Git LFS pointer"));
    }
    let header_bytes = u64::from_le_bytes(start);
    if header_bytes > LARGEST_DOCUMENT.min(file_bytes) {
        return Err(not_safetensors());
    }
    let mut header = vec![0; header_bytes as usize];
    file.read_exact(&mut header)?;
    let header: Value = serde_json::from_slice(&header).map_err(|_| not_safetensors())?;
    let entry = header.get(key).ok_or(BlobError::Unsound(format!("has no tensor `{key}`")))?;

    let mut stored_shape = shape.to_vec();
    if let ("F4", Some(pairs)) = (dtype.safetensors_name, stored_shape.last_mut()) {
        *pairs = pairs.saturating_mul(2);
    }
    let expected = [json!(dtype.safetensors_name), json!(stored_shape)];
    let found = [&entry["dtype"], &entry["shape"]];
    if found != expected.each_ref() {
        return Err(BlobError::Unsound(format!(
            "holds `{key}` as {} {}, where the definition has {} {}",
            found[0], found[1], expected[0], expected[1]
        )));
    }
    let [first, end] = [0, 1].map(|index| {
        let offset = entry["data_offsets"][index].as_u64()?.checked_add(8 + header_bytes)?;
        (offset <= file_bytes).then_some(offset)
    });
    let bytes = shape.iter().fold(dtype.bytes, |bytes, &size| bytes.saturating_mul(size));
    first.filter(|first| end == Some(first.saturating_add(bytes))).ok_or_else(not_safetensors)
}

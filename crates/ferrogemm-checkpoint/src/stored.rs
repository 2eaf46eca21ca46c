//! The tensors of a checkpoint's file, which must all have known types and fill it exactly.

use std::cmp::Reverse;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::dtype::Dtype;
use crate::error::{At, quoted};
use crate::header::{Header, LENGTH_BYTES, METADATA, Record};
use crate::{Error, Result};

/// The format's own limit.
const MOST_HEADER_BYTES: u64 = 100_000_000;
const MOST_AXES: usize = 16;

/// One tensor of one file.
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub path: Arc<Path>,
    pub name: String,
    pub dtype: Dtype,
    /// The product of the axes that are not zero, times the type's size, fits an `isize`.
    pub shape: Vec<usize>,
    /// From the start of the file.
    pub offset: u64,
}

impl Stored {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.len() * self.dtype.size
    }

    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::new(&self.path, problem).about(&self.name)
    }

    /// Fills `bytes` from `start` bytes into the tensor.
    pub fn read_into(&self, start: usize, bytes: &mut [u8]) -> Result<()> {
        let position = self.offset + start as u64;
        let read = File::open(&self.path).and_then(|file| file.read_exact_at(bytes, position));
        read.map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => self.error("the file was truncated while it was open"),
            _ => self.error(error),
        })
    }

    /// The bytes of `count` elements, from `first` on.
    pub fn read(&self, first: usize, count: usize) -> Result<Vec<u8>> {
        let (mut bytes, length) = (Vec::new(), count * self.dtype.size);
        bytes.try_reserve_exact(length).map_err(|error| self.error(error))?;
        bytes.resize(length, 0);
        self.read_into(first * self.dtype.size, &mut bytes).map(|()| bytes)
    }
}

/// A file's tensors, in the order of their data, which must fill the rest of the file.
pub(crate) fn read(path: &Path) -> Result<Vec<Stored>> {
    let header = Header::read(path, MOST_HEADER_BYTES).at(path)?;
    let Header { data_start, file_bytes, .. } = header;
    let shared: Arc<Path> = path.into();
    let mut tensors = Vec::new();
    for (name, record) in header.records() {
        let (dtype, shape, start) = describe(&record).at(path).map_err(|e| e.about(name))?;
        let offset = data_start.saturating_add(start);
        tensors.push(Stored { path: shared.clone(), name: name.into(), dtype, shape, offset });
    }
    tensors.sort_by_key(|tensor| (tensor.offset, tensor.bytes()));
    let mut end = data_start;
    for tensor in &tensors {
        if tensor.offset != end {
            return Err(tensor.error("its data does not start where the previous tensor's ends"));
        }
        end += tensor.bytes() as u64;
        if end > file_bytes {
            let sizes = format!("it has {file_bytes} bytes, and this tensor ends at byte {end}");
            return Err(tensor.error(format!("the file is truncated: {sizes}")));
        }
    }
    if end != file_bytes {
        return Err(Error::new(path, format!("{} bytes follow the last tensor", file_bytes - end)));
    }
    Ok(tensors)
}

fn describe(record: &Record) -> std::result::Result<(Dtype, Vec<usize>, u64), String> {
    let numbers = |name: &str, field: &Value| {
        let list = field.as_array().filter(|list| list.len() <= MOST_AXES);
        list.and_then(|list| list.iter().map(Value::as_u64).collect::<Option<Vec<_>>>())
            .ok_or_else(|| format!("{name}: expected a list of up to {MOST_AXES} whole numbers"))
    };
    let name = record.dtype.as_str().ok_or("dtype: expected a string")?;
    let dtype =
        Dtype::in_checkpoints(name).ok_or_else(|| format!("unsupported type {}", quoted(name)))?;
    let shape = numbers("shape", record.shape)?;
    let offsets = numbers("data_offsets", record.data_offsets)?;
    let room = (shape.iter())
        .try_fold(dtype.size as u64, |bytes, &size| bytes.checked_mul(size.max(1)))
        .filter(|&bytes| isize::try_from(bytes).is_ok())
        .ok_or_else(|| format!("shape {shape:?} is too large"))?;
    let bytes = if shape.contains(&0) { 0 } else { room };
    match record.start_of(bytes) {
        Some(start) if offsets.len() == 2 => {
            Ok((dtype, shape.into_iter().map(|size| size as usize).collect(), start))
        }
        _ => Err(format!("{name} {shape:?} takes {bytes} bytes, but data_offsets is {offsets:?}")),
    }
}

/// Gives the tensors of a new file their offsets, and returns the bytes that come before them.
pub(crate) fn lay_out(mut tensors: Vec<&mut Stored>) -> Vec<u8> {
    // With the widest types first, every tensor is aligned.
    tensors.sort_by_key(|tensor| Reverse(tensor.dtype.size));
    let (mut header, mut end) = (json!({METADATA: {"format": "pt"}}), 0);
    for tensor in &mut tensors {
        tensor.offset = end;
        end += tensor.bytes() as u64;
        header[&tensor.name] = json!({
            "dtype": tensor.dtype.name, "shape": tensor.shape, "data_offsets": [tensor.offset, end]
        });
    }
    let mut text = header.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(LENGTH_BYTES as usize), b' ');
    let length = text.len() as u64;
    tensors.into_iter().for_each(|tensor| tensor.offset += LENGTH_BYTES + length);
    [&length.to_le_bytes()[..], &text].concat()
}

//! The tensors of a checkpoint's file, which must all have known types and fill it exactly.

use std::cmp::Reverse;
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::dtype::Dtype;
use crate::error::{At, quoted};
use crate::header::{Header, LENGTH_BYTES, METADATA, MOST_TENSORS, Record};
use crate::source::Source;
use crate::{Error, Result};

/// The format's own limit.
const MOST_HEADER_BYTES: u64 = 100_000_000;
const MOST_NAME_BYTES: usize = 1024;
const MOST_AXES: usize = 16;
pub(crate) const NOT_FINITE: &str = "it holds a NaN or an infinity";

/// One tensor of one file.
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub path: Arc<Path>,
    /// None in a file that is still to be written.
    pub source: Option<Arc<Source>>,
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

    pub fn error(&self, problem: impl Display) -> Error {
        Error::new(&self.path, problem).about(&self.name)
    }

    pub fn mistyped(&self, expected: &str) -> Error {
        self.error(format!("expected {expected}, got {}", self.dtype.name))
    }

    pub fn misshapen(&self, expected: impl Display) -> Error {
        self.error(format!("expected {expected}, got shape {:?}", self.shape))
    }

    pub fn expect_shape(&self, shape: &[usize]) -> Result<()> {
        if self.shape == shape { Ok(()) } else { Err(self.misshapen(format!("shape {shape:?}"))) }
    }

    /// Zeros, or an error about this tensor if there is no room for them.
    pub fn buffer(&self, length: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(length).map_err(|error| self.error(error))?;
        bytes.resize(length, 0);
        Ok(bytes)
    }

    /// Fills `bytes` from `start` bytes into the tensor.
    pub fn read_into(&self, start: usize, bytes: &mut [u8]) -> Result<()> {
        self.read_runs([(start, bytes)])
    }

    /// The same for several starts.
    pub fn read_runs<'a>(
        &self,
        runs: impl IntoIterator<Item = (usize, &'a mut [u8])>,
    ) -> Result<()> {
        let source = self.source.as_ref().ok_or_else(|| self.error("it is not written yet"))?;
        let runs = runs.into_iter().map(|(start, bytes)| (self.offset + start as u64, bytes));
        source.read(runs).map_err(|error| self.error(error))
    }

    /// The bytes of `count` elements, from `first` on.
    pub fn read(&self, first: usize, count: usize) -> Result<Vec<u8>> {
        let mut bytes = self.buffer(count * self.dtype.size)?;
        self.read_into(first * self.dtype.size, &mut bytes).map(|()| bytes)
    }

    pub fn read_all(&self) -> Result<Vec<u8>> {
        self.read(0, self.len())
    }

    /// The numbers of a type that can scale.
    pub fn read_finite(&self) -> Result<Vec<f32>> {
        let numbers = self.dtype.decode(&self.read_all()?);
        let is_finite = numbers.iter().all(|number| number.is_finite());
        if is_finite { Ok(numbers) } else { Err(self.error(NOT_FINITE)) }
    }

    pub fn read_integers(&self) -> Result<Vec<i64>> {
        let bytes = self.read_all()?;
        Ok(match self.dtype {
            Dtype::I32 => {
                bytes.as_chunks().0.iter().map(|&it| i32::from_le_bytes(it).into()).collect()
            }
            Dtype::I64 => bytes.as_chunks().0.iter().map(|&it| i64::from_le_bytes(it)).collect(),
            _ => return Err(self.mistyped("I32 or I64")),
        })
    }
}

/// A file's tensors, in the order of their data, which must fill the rest of the file.
pub(crate) fn read(path: &Path) -> Result<Vec<Stored>> {
    let header = Header::read(path, MOST_HEADER_BYTES).at(path)?;
    let (data_start, file_bytes) = (header.data_start, header.metadata.len());
    let source = Arc::new(Source::new(path, &header.metadata).at(path)?);
    let shared: Arc<Path> = path.into();
    let mut tensors = Vec::new();
    for (name, record) in header.records() {
        check_name(path, name)?;
        let described = record.and_then(|record| describe(&record));
        let (dtype, shape, start) = described.at(path).map_err(|e| e.about(name))?;
        let offset = data_start.saturating_add(start);
        let (path, source) = (shared.clone(), Some(source.clone()));
        tensors.push(Stored { path, source, name: name.into(), dtype, shape, offset });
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

fn check_name(path: &Path, name: &str) -> Result<()> {
    if name.len() <= MOST_NAME_BYTES {
        return Ok(());
    }
    let problem = format!("its name has more than {MOST_NAME_BYTES} bytes, which is the limit");
    Err(Error::new(path, problem).about(name))
}

/// Whether a file could list so many tensors that come from the one at `source`.
pub(crate) fn check_count(source: &Path, tensors: usize) -> Result<()> {
    // The metadata is an entry too.
    if tensors < MOST_TENSORS { Ok(()) } else { Err(too_many(source)) }
}

fn too_many(source: &Path) -> Error {
    Error::new(
        source,
        "it would become more tensors than one file may list. Save it in smaller shards",
    )
}

fn describe(record: &Record) -> std::result::Result<(Dtype, Vec<usize>, u64), String> {
    let numbers = |name: &str, field: &Value| {
        let list = field.as_array().filter(|list| list.len() <= MOST_AXES);
        list.and_then(|list| list.iter().map(Value::as_u64).collect::<Option<Vec<_>>>())
            .ok_or_else(|| format!("{name}: expected a list of up to {MOST_AXES} whole numbers"))
    };
    let name = record.dtype.as_str().ok_or("dtype: expected a string")?;
    let dtype =
        Dtype::from_name(name).ok_or_else(|| format!("unsupported type {}", quoted(name)))?;
    let mut shape = numbers("shape", &record.shape)?;
    if dtype == Dtype::FP4_PAIR {
        let last = shape.last_mut().filter(|size| size.is_multiple_of(2));
        *last.ok_or("shape: expected an even last axis, for F4")? /= 2;
    }
    let offsets = numbers("data_offsets", &record.data_offsets)?;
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
/// What [`read`] would refuse is an error about the `source` of the tensors.
pub(crate) fn lay_out(source: &Path, mut tensors: Vec<&mut Stored>) -> Result<Vec<u8>> {
    check_count(source, tensors.len())?;
    // With the widest types first, every tensor is aligned.
    tensors.sort_by_key(|tensor| Reverse(tensor.dtype.size));
    let (mut header, mut end) = (json!({METADATA: {"format": "pt"}}), 0);
    for tensor in &mut tensors {
        check_name(source, &tensor.name)?;
        tensor.offset = end;
        end += tensor.bytes() as u64;
        let mut shape = tensor.shape.clone();
        if let (Dtype::FP4_PAIR, Some(pairs)) = (tensor.dtype, shape.last_mut()) {
            *pairs *= 2;
        }
        header[&tensor.name] = json!({
            "dtype": tensor.dtype.name, "shape": shape, "data_offsets": [tensor.offset, end]
        });
    }
    let mut text = header.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(LENGTH_BYTES as usize), b' ');
    let length = text.len() as u64;
    if length > MOST_HEADER_BYTES {
        return Err(too_many(source));
    }
    tensors.into_iter().for_each(|tensor| tensor.offset += LENGTH_BYTES + length);
    Ok([&length.to_le_bytes()[..], &text].concat())
}

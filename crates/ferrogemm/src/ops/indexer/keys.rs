//! The keys that an indexer scores, and the checks of all its inputs.

use super::job::{Ranges, Scoring, Store, StoreKind};
use crate::format::{Factor, MX_BLOCK, Role};
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Error, Format, Operand, PageTable, Result, Tensor};

pub(super) const MAX_HEADS: usize = 128;
pub(crate) const HEAD_SIZES: [usize; 3] = [32, 64, 128];
const FORMATS: [Format; 2] = [Format::MXFP8, Format::MXFP4];
pub(crate) const SCALE_BYTES: usize = size_of::<f32>();

/// E4M3 keys with one FP32 scale each, and the part of them that each query sees.
///
/// MXFP8 queries go with MXFP8 keys, and FP4 queries with FP4 keys. Both have for a scale an `i32`
/// with one E8M0 for each 32 values, the first in the lowest byte. FP4 has `D / 2` bytes in place
/// of each `D` below.
///
/// Ranges, lengths and page numbers are `i32` or `i64` tensors on the keys' device. The host never reads
/// them, and any that points outside the keys is clamped.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct IndexerKeys<'a> {
    form: Form<'a>,
    sequence_ids: Option<Tensor<'a>>,
}

#[derive(Clone, Copy, Debug)]
#[allow(clippy::large_enum_variant)]
enum Form<'a> {
    Ranged { values: Tensor<'a>, scales: Tensor<'a>, starts: Tensor<'a>, ends: Tensor<'a> },
    Paged { cache: Tensor<'a>, table: PageTable<'a> },
}

impl<'a> IndexerKeys<'a> {
    /// For prefill, with queries `[S, H, D]`. `values` is `[N, D]` and `scales` is `[N]`.
    /// Query `i` sees the keys from `starts[i]` up to `ends[i]`.
    pub fn ranged(
        values: Tensor<'a>,
        scales: Tensor<'a>,
        starts: Tensor<'a>,
        ends: Tensor<'a>,
    ) -> Self {
        Self { form: Form::Ranged { values, scales, starts, ends }, sequence_ids: None }
    }

    /// For decoding, with queries `[B, next_n, H, D]`.
    ///
    /// `cache` is `[pages, page_size, 1, D + 4]` in bytes. Despite that shape, a page holds all its
    /// keys and then all their scales. A sequence's length in `table` is that of its last query,
    /// and each query before it sees one key fewer. The lengths of a dense table may instead be
    /// `[B, next_n]`.
    ///
    /// Any sequence of a CSR table could have all its pages, so logits and scratch are sized for that.
    pub fn from_page_table(cache: Tensor<'a>, table: PageTable<'a>) -> Self {
        Self { form: Form::Paged { cache, table }, sequence_ids: None }
    }

    /// Short for [`IndexerKeys::from_page_table`] with [`PageTable::dense`].
    pub fn paged(cache: Tensor<'a>, block_table: Tensor<'a>, lengths: Tensor<'a>) -> Self {
        Self::from_page_table(cache, PageTable::dense(block_table, lengths))
    }

    /// For paged keys with a `next_n` of one, where sequences differ in their number of queries.
    /// Neighbours with equal entries in `ids`, which is `[B]`, must have equal rows in the block
    /// table, and then share the reading of their pages if the ids are `i32` and the table is dense.
    pub fn sequence_ids(self, ids: Tensor<'a>) -> Self {
        Self { sequence_ids: Some(ids), ..self }
    }

    /// The most keys that a query can see. It means nothing for shapes that are refused.
    pub(super) fn capacity(&self) -> usize {
        let size = |tensor: &Tensor<'_>, axis| tensor.shape().get(axis).copied().unwrap_or(0);
        match &self.form {
            Form::Ranged { values, .. } => size(values, 0),
            Form::Paged { cache, table } => size(cache, 1).saturating_mul(table.listed()),
        }
    }

    /// Checks the inputs, and that `out` shares no memory with them.
    pub(super) fn validate(
        &self,
        queries: &Operand<'_>,
        weights: &Tensor<'_>,
        out: &Tensor<'_>,
        device: Device,
    ) -> Result<Scoring> {
        let input = |name, tensor: &Tensor<'_>, dtypes: &[DType]| {
            check::input(name, tensor, device, dtypes)?;
            check::disjoint("out", out, &[(name, Some(tensor))])
        };
        let q = &queries.values;
        let (value_types, scale_type): (&[_], _) = match queries.scales {
            Some(_) if queries.element() == DType::E2M1x2 => {
                (&[DType::U8, DType::E2M1x2], DType::I32)
            }
            Some(_) => (&[DType::E4M3, DType::U8], DType::I32),
            None => (&[DType::E4M3], DType::F32),
        };
        if let Some(format) = queries.format.filter(|format| !FORMATS.contains(format)) {
            return Err(Error::Unsupported(format!("q: the indexer takes no {format}")));
        }
        queries.check_stated_types(Role { values: "q", scales: "q's scales", k_is_last: true })?;
        input("q", q, value_types)?;
        queries.refuse_tensor_scale()?;
        let [sequences, steps, heads, key_bytes] = match self.form {
            Form::Ranged { .. } => {
                check::sizes("q", q, "[S, H, D]").map(|[rows, heads, size]| [1, rows, heads, size])
            }
            Form::Paged { .. } => check::sizes("q", q, "[B, next_n, H, D]"),
        }?;
        let head_size = key_bytes * queries.values_per_element();
        if !(1..=MAX_HEADS).contains(&heads) || !HEAD_SIZES.contains(&head_size) {
            let expected = format!("1 to {MAX_HEADS} heads of size 32, 64 or 128");
            return Err(check::wrong_shape("q", expected, q));
        }
        if let Some(scales) = &queries.scales {
            refuse_other_scales("q's scales", scales, scale_type)?;
            input("q's scales", scales, &[scale_type])?;
            check::shape("q's scales", scales, &q.shape()[..q.shape().len() - 1])?;
        }
        if let Some(block) = queries.scale_block.filter(|&block| block != MX_BLOCK) {
            return Err(Error::invalid("scale_block", MX_BLOCK, block));
        }
        input("weights", weights, &[DType::F32])?;
        check::shape("weights", weights, &[sequences * steps, heads])?;

        let (store, ranges) = match &self.form {
            Form::Ranged { values, scales, starts, ends } => {
                let [keys, stored] = check::sizes("values", values, "[N, D]")?;
                let element = Operand::from(*values).element();
                if element != queries.element()
                    && Factor::VALUE_TYPES.contains(&element)
                    && stored.checked_mul(element.values_per_element()) == Some(head_size)
                {
                    let (name, taken) = (values.name_or("values"), "keys of the type of q");
                    return Err(Error::unsupported(name, taken, format!("type {element}")));
                }
                input("values", values, value_types)?;
                check::shape("values", values, &[keys, key_bytes])?;
                refuse_other_scales("scales", scales, scale_type)?;
                input("scales", scales, &[scale_type])?;
                let scales = if scales.shape() == [keys, 1] {
                    Matrices::of(scales).transposed()
                } else {
                    check::shape("scales", scales, &[keys])?;
                    Matrices::of(scales)
                };
                for (name, bounds) in [("starts", starts), ("ends", ends)] {
                    input(name, bounds, check::INDICES)?;
                    check::shape(name, bounds, &[steps])?;
                }
                let store = Store::Matrix {
                    values: Matrices { dtype: queries.element(), ..Matrices::of(values) },
                    scales,
                    bounds: [starts, ends].map(Matrices::of),
                };
                (store, Ranges::new(None, keys))
            }
            Form::Paged { cache, table } => {
                input("cache", cache, &[DType::U8, DType::E4M3, DType::E2M1x2])?;
                let sizes = check_pages(cache, key_bytes)?;
                let (pages, is_by_step) =
                    table.validate_by_step(sequences, Some(steps), sizes, device)?;
                check::disjoint("out", out, &table.tensors())?;
                let step_bytes = if pages.count > 1 { cache.strides()[0] } else { 0 };
                let shortfall = (!is_by_step).then_some(steps.saturating_sub(1));
                let store = Store::Pages { address: cache.address(), step_bytes, pages };
                (store, Ranges::new(shortfall, pages.capacity()))
            }
        };

        if let Some(ids) = &self.sequence_ids {
            input("sequence_ids", ids, check::INDICES)?;
            if steps != 1 || matches!(self.form, Form::Ranged { .. }) {
                let found = format!("q of shape {:?}", q.shape());
                return Err(Error::invalid(
                    ids.name_or("sequence_ids"),
                    "paged keys and a next_n of 1",
                    found,
                ));
            }
            check::shape("sequence_ids", ids, &[sequences])?;
        }
        Ok(Scoring {
            sequences,
            steps,
            heads,
            head_size,
            q: Matrices { dtype: queries.element(), ..Matrices::of(q) },
            q_sequence_stride: if sequences > 1 { q.strides()[0] } else { 0 },
            q_scales: queries.scales.as_ref().map(Matrices::of),
            weights: Matrices::of(weights),
            store,
            ranges,
            // They only save time. Narrowing could make different ids equal, and in CSR equal
            // pages have different entries.
            ids: self
                .sequence_ids
                .as_ref()
                .map(Matrices::of)
                .filter(|ids| ids.dtype == DType::I32 && store.kind() != StoreKind::Csr),
        })
    }
}

/// Scales of another format than the queries call for are sound, but have no kernel.
fn refuse_other_scales(name: &'static str, scales: &Tensor<'_>, taken: DType) -> Result<()> {
    let found = scales.dtype();
    if found != taken && Factor::scale_types(DType::E4M3).contains(&found) {
        return Err(Error::unsupported(scales.name_or(name), taken, format!("type {found}")));
    }
    Ok(())
}

/// The bytes at which a key's values and its scale start, in a page of `size` keys.
pub(crate) fn place_in_page(size: usize, value_bytes: usize, offset: usize) -> [usize; 2] {
    [offset * value_bytes, size * value_bytes + offset * SCALE_BYTES]
}

/// The number of pages and the keys in each.
pub(crate) fn check_pages(cache: &Tensor<'_>, value_bytes: usize) -> Result<[usize; 2]> {
    let key_bytes = value_bytes + SCALE_BYTES;
    let (count, size) = match *cache.shape() {
        [count, size, 1, bytes] if size > 0 && bytes == key_bytes => (count, size),
        _ => {
            let expected = format!("shape [pages, page_size, 1, {key_bytes}]");
            return Err(check::wrong_shape("cache", expected, cache));
        }
    };
    let strides = cache.strides();
    let is_whole = strides[3] == 1 && (size == 1 || strides[1] == key_bytes);
    let is_aligned = cache.address().is_multiple_of(SCALE_BYTES as u64)
        && (count == 1 || strides[0].is_multiple_of(SCALE_BYTES));
    if count > 0 && !(is_whole && (is_aligned || cache.device() == Device::Cpu)) {
        let found = format!("strides {strides:?} at address {:#x}", cache.address());
        let expected = "contiguous pages, on a GPU each aligned to 4 bytes";
        return Err(Error::invalid(cache.name_or("cache"), expected, found));
    }
    Ok([count, size])
}

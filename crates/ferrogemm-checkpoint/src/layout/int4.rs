//! INT4 in words of eight codes, which each writer packs along another axis or in another order.

use ferrogemm::{DType, Format, bf16, f16};

use super::{Layout, Pool, Quantization, before};
use crate::Result;
use crate::dtype::Dtype;
use crate::scheme::Packing;
use crate::stored::Stored;
use crate::weight::Scaling;

/// Four-bit codes in an int32.
pub(crate) const PER_WORD: usize = 8;
/// The groups that kernels take, best first. Each divides the one before.
pub(crate) const GROUPS: [usize; 3] = [128, 64, 32];
/// Where in its word AWQ puts each of eight neighbours.
const AWQ_PLACES: [usize; PER_WORD] = [0, 4, 1, 5, 2, 6, 3, 7];
/// So many stored rows are transposed together, to fill whole cache lines of the result.
const BAND: usize = 128;

#[derive(Clone, Debug)]
pub(crate) struct Int4 {
    packing: Packing,
    /// How many matrices there are, and the N and K of each.
    size: [usize; 3],
    stored_group: usize,
    format: Format,
    scales: Stored,
    zero_points: Option<Stored>,
    /// The group of each column.
    group_index: Option<Stored>,
    shape_note: Option<Stored>,
}

pub(super) fn find(pool: &Pool, values: &Stored) -> Result<Option<Quantization>> {
    let (weight, packing) =
        match (values.name.strip_suffix("_packed"), before(&values.name, "qweight")) {
            (Some(weight), _) => (weight.to_owned(), Packing::CompressedTensors),
            (_, Some(module)) => {
                let problem = "only a scheme of GPTQ or AWQ can tell how it is packed";
                (
                    format!("{module}weight"),
                    pool.scheme.packing.ok_or_else(|| values.error(problem))?,
                )
            }
            _ => return Ok(None),
        };
    if values.dtype != Dtype::I32 {
        return Err(values.mistyped("I32"));
    }
    let is_transposed = packing != Packing::CompressedTensors;
    let stem = weight.strip_suffix("weight").filter(|_| is_transposed).unwrap_or(&weight);
    let [scales, zero_points, group_index] = match is_transposed {
        true => ["scales", "qzeros", "g_idx"],
        false => ["_scale", "_zero_point", "_g_idx"],
    }
    .map(|end| format!("{stem}{end}"));
    let scales = pool.partner(values, "scales", &scales)?;
    let zero_points = match is_transposed || pool.scheme.has_zero_points {
        true => Some(pool.partner(values, "zero points", &zero_points)?),
        false => pool.tensors.get(&zero_points),
    };
    let group_index = pool.tensors.get(&group_index);
    let shape_note = (!is_transposed)
        .then(|| pool.partner(values, "sizes", &format!("{weight}_shape")))
        .transpose()?;

    let (batch, [n, k]) = weight_shape(values, packing, shape_note)?;
    let stored_group = stored_group(pool, scales, is_transposed, batch, [n, k])?;
    if let Some(zero_points) = zero_points {
        let groups = k.div_ceil(stored_group);
        let shape = match zero_points.dtype {
            Dtype::I32 if is_transposed => [groups, n.div_ceil(PER_WORD)],
            Dtype::I32 => [n.div_ceil(PER_WORD), groups],
            // Older releases of compressed-tensors did not pack them.
            Dtype::I8 if !is_transposed => [n, groups],
            _ => return Err(zero_points.mistyped("I32")),
        };
        zero_points.expect_shape(&[batch, &shape].concat())?;
    }
    group_index.map(|index| index.expect_shape(&[batch, &[k]].concat())).transpose()?;
    let is_fit = |group: &usize| stored_group >= k || stored_group.is_multiple_of(*group);
    let Some(group) = GROUPS.into_iter().find(is_fit) else {
        return Err(scales.error(format!("no kernel takes INT4 in groups of {stored_group}")));
    };
    let format = Format::new(DType::I4x2, scale_type(scales)?, [1, group])
        .and_then(
            |format| if zero_points.is_some() { format.with_zero_points() } else { Ok(format) },
        )
        .map_err(|error| values.error(error))?;
    let layout = Layout::Int4(Box::new(Int4 {
        packing,
        size: [batch.iter().product(), n, k],
        stored_group,
        format,
        scales: scales.clone(),
        zero_points: zero_points.cloned(),
        group_index: group_index.cloned(),
        shape_note: shape_note.cloned(),
    }));
    let value_shape = [batch, &format.value_shape(n, k)].concat();
    Ok(Some(Quantization { name: weight, value_shape, format, layout }))
}

/// The axes of the stack, and N and K.
fn weight_shape<'a>(
    values: &'a Stored,
    packing: Packing,
    note: Option<&Stored>,
) -> Result<(&'a [usize], [usize; 2])> {
    let Some((batch, &[rows, cols])) = values.shape.split_last_chunk().filter(|_| values.len() > 0)
    else {
        return Err(values.misshapen("a matrix"));
    };
    let [n, k] = match note {
        Some(note) => {
            note.expect_shape(&[values.shape.len()])?;
            let stated = note.read_integers()?;
            let sizes = Vec::from_iter(stated.iter().map(|&size| size.max(0) as usize));
            match sizes.strip_prefix(batch) {
                Some(&[n, k]) if [n, k.div_ceil(PER_WORD)] == [rows, cols] => [n, k],
                _ => return Err(values.misshapen(format!("four-bit codes for shape {stated:?}"))),
            }
        }
        None if packing == Packing::Awq => [cols * PER_WORD, rows],
        None => [cols, rows * PER_WORD],
    };
    if !k.is_multiple_of(2) {
        return Err(values.error(format!("no kernel takes INT4 with an odd K, of {k}")));
    }
    Ok((batch, [n, k]))
}

/// How many columns share a stored scale.
fn stored_group(
    pool: &Pool,
    scales: &Stored,
    is_transposed: bool,
    batch: &[usize],
    [n, k]: [usize; 2],
) -> Result<usize> {
    let groups = match scales.shape.strip_prefix(batch) {
        Some(&[groups, rows]) if is_transposed && rows == n => groups,
        Some(&[rows, groups]) if !is_transposed && rows == n => groups,
        _ if !is_transposed && scales.len() == 1 => 1,
        _ => 0,
    };
    // Where the last group is partial, only the scheme can tell the size.
    let declared = pool.scheme.groups.iter().copied().filter(|&size| k.div_ceil(size) == groups);
    let declared = declared.min_by_key(|&size| k % size);
    let even = (groups > 0 && k.is_multiple_of(groups)).then(|| k / groups);
    declared.or(even).ok_or_else(|| {
        scales.misshapen(format!("a scale for each group of a weight of shape {:?}", [n, k]))
    })
}

/// A type of 16 bits that holds every scale.
fn scale_type(scales: &Stored) -> Result<DType> {
    match scales.dtype {
        Dtype::BF16 => Ok(DType::BF16),
        Dtype::F16 => Ok(DType::F16),
        Dtype::F32 => {
            let numbers = scales.read_finite()?;
            if numbers.iter().all(|&scale| bf16::from_f32(scale).to_f32() == scale) {
                Ok(DType::BF16)
            } else if numbers.iter().all(|&scale| f16::from_f32(scale).to_f32() == scale) {
                Ok(DType::F16)
            } else {
                Err(scales.error("INT4 takes BF16 or FP16 scales, and both would round these"))
            }
        }
        _ => Err(scales.mistyped("BF16, F16 or F32")),
    }
}

fn code(word: u32, place: usize) -> u8 {
    (word >> (4 * place)) as u8 & 0xf
}

impl Int4 {
    pub fn companions(&self) -> Vec<&Stored> {
        let optional = [&self.zero_points, &self.group_index, &self.shape_note];
        [&self.scales].into_iter().chain(optional.into_iter().flatten()).collect()
    }

    /// Fills `pairs`, which is `[matrices, N, K / 2]`.
    pub fn read_values(&self, values: &Stored, pairs: &mut [u8]) -> Result<()> {
        self.check_order()?;
        let [_, n, k] = self.size;
        if self.packing == Packing::CompressedTensors && k.is_multiple_of(PER_WORD) {
            return values.read_into(0, pairs);
        }
        let words = values.len() / self.size[0];
        for (matrix, pairs) in pairs.chunks_mut(n * k / 2).enumerate() {
            let stored = values.read(matrix * words, words)?;
            match self.packing {
                Packing::CompressedTensors => {
                    let rows = pairs.chunks_mut(k / 2).zip(stored.chunks(stored.len() / n));
                    rows.for_each(|(row, padded)| row.copy_from_slice(&padded[..k / 2]));
                }
                Packing::Gptq { .. } => {
                    transpose_words(stored.as_chunks().0, pairs.as_chunks_mut().0, n)
                }
                Packing::Awq => transpose_awq(stored.as_chunks().0, pairs, [n, k]),
            }
        }
        Ok(())
    }

    pub fn read_scaling(&self) -> Result<Scaling> {
        let (numbers, n, groups) = (self.scales.read_finite()?, self.size[1], self.stored_groups());
        let bits = |scale: f32| match self.format.scale() {
            DType::BF16 => bf16::from_f32(scale).to_le_bytes(),
            _ => f16::from_f32(scale).to_le_bytes(),
        };
        let scales = self.for_each_group(|matrix, row, group| {
            bits(match self.packing {
                _ if numbers.len() == 1 => numbers[0],
                Packing::CompressedTensors => numbers[(matrix * n + row) * groups + group],
                _ => numbers[(matrix * groups + group) * n + row],
            })
        });
        let zero_points = self.zero_points.as_ref().map(|stored| self.read_zero_points(stored));
        let zero_points = zero_points.transpose()?;
        Ok(Scaling { scales: scales.into_flattened(), tensor_scale: None, zero_points })
    }

    fn read_zero_points(&self, stored: &Stored) -> Result<Vec<u8>> {
        let (bytes, n, groups) = (stored.read_all()?, self.size[1], self.stored_groups());
        if stored.dtype == Dtype::I8 {
            if bytes.iter().any(|byte| byte.wrapping_add(8) > 15) {
                return Err(stored.error("expected zero points from -8 to 7"));
            }
            let at = |matrix, row, group| (matrix * n + row) * groups + group;
            return Ok(
                self.for_each_group(|m, row, group| bytes[at(m, row, group)].wrapping_add(8))
            );
        }
        let (words, across) = (bytes.as_chunks().0, n.div_ceil(PER_WORD));
        Ok(self.for_each_group(|matrix, row, group| {
            let (outer, place) = (row / PER_WORD, row % PER_WORD);
            let word = u32::from_le_bytes(match self.packing {
                Packing::CompressedTensors => words[(matrix * across + outer) * groups + group],
                _ => words[(matrix * groups + group) * across + outer],
            });
            match self.packing {
                Packing::Awq => code(word, AWQ_PLACES[place]),
                // The ones are taken from the whole word, so a zero point of 0 borrows from the next.
                Packing::Gptq { is_less_one: true } => code(word.wrapping_add(0x1111_1111), place),
                _ => code(word, place),
            }
        }))
    }

    fn stored_groups(&self) -> usize {
        self.size[2].div_ceil(self.stored_group)
    }

    /// An item for each group that is given out, from its matrix, its row and its stored group.
    fn for_each_group<T>(&self, item: impl Fn(usize, usize, usize) -> T) -> Vec<T> {
        let ([matrices, n, k], size) = (self.size, self.format.block()[1]);
        let groups = Vec::from_iter((0..k).step_by(size).map(|col| col / self.stored_group));
        let mut items = Vec::with_capacity(matrices * n * groups.len());
        for (matrix, row) in (0..matrices * n).map(|index| (index / n, index % n)) {
            items.extend(groups.iter().map(|&group| item(matrix, row, group)));
        }
        items
    }

    fn check_order(&self) -> Result<()> {
        let Some(stored) = &self.group_index else { return Ok(()) };
        let index = stored.read_integers()?;
        let in_order = (0..self.size[2]).map(|col| (col / self.stored_group) as i64).cycle();
        // compressed-tensors leaves -1 where it has chosen no order.
        if index.iter().zip(in_order).all(|(&a, b)| a == b) || index.iter().all(|&a| a == -1) {
            return Ok(());
        }
        Err(stored.error("no kernel takes reordered activations (desc_act, or actorder by group)"))
    }
}

/// GPTQ has our words, in `[K / 8, N]`.
fn transpose_words(stored: &[[u8; 4]], words: &mut [[u8; 4]], n: usize) {
    let (across, height) = (stored.len() / n, BAND / PER_WORD);
    for (band, rows) in stored.chunks(height * n).enumerate() {
        for (col, line) in words.chunks_mut(across).enumerate() {
            for (word, row) in line[band * height..].iter_mut().zip(rows.chunks(n)) {
                *word = row[col];
            }
        }
    }
}

/// AWQ has `[K, N / 8]`, so two of its rows make a column of our pairs.
fn transpose_awq(stored: &[[u8; 4]], pairs: &mut [u8], [n, k]: [usize; 2]) {
    let across = n / PER_WORD;
    for (band, rows) in stored.chunks(BAND * across).enumerate() {
        for (col, lines) in pairs.chunks_mut(PER_WORD * k / 2).enumerate() {
            for (step, two_rows) in rows.chunks(2 * across).enumerate() {
                let [even, odd] = [col, across + col].map(|at| u32::from_le_bytes(two_rows[at]));
                for (line, place) in AWQ_PLACES.into_iter().enumerate() {
                    lines[(line * k + band * BAND) / 2 + step] =
                        code(even, place) | code(odd, place) << 4;
                }
            }
        }
    }
}

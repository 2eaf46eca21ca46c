//! Indexer inputs, and their logits in float64.

use ferrogemm::DType::{self, E4M3, F32, I32};
use ferrogemm::{
    Buffer, IndexerKeys, IndexerLogits, IndexerTopK, Operand, PageTable, Stream, Tensor,
};
use ferrogemm_suite::oracle::round;
use ferrogemm_suite::{Array, Data, Layout, Placed, Rng};

use crate::grouping::widened;

/// Every key is one of this many vectors under its own scale, which keeps the oracle quick.
const VECTORS: usize = 41;

#[derive(Clone, Debug)]
pub enum Form {
    /// The number of keys, and each row's start and end.
    Ranged(usize, Vec<[i32; 2]>),
    Paged(Paging),
}

#[derive(Clone, Debug)]
pub struct Paging {
    pub page: usize,
    /// Bytes before each page.
    pub gap: usize,
    /// Pages in each row of the table.
    pub listed: usize,
    pub next_n: usize,
    /// One for each row, or with `per_sequence` one for each sequence.
    pub lengths: Vec<i32>,
    pub per_sequence: bool,
    pub ids: Option<Vec<i32>>,
    /// Whether some page numbers lie outside the cache.
    pub wild: bool,
    pub csr: Option<Csr>,
}

/// A CSR table, which lists only the pages that the lengths reach. Those are by sequence.
#[derive(Clone, Copy, Debug)]
pub enum Csr {
    LastLengths,
    /// Without those, for lengths that fill their pages.
    FullPages,
}

impl Paging {
    pub fn new(page: usize, next_n: usize, lengths: &[i32]) -> Self {
        let listed = (*lengths.iter().max().unwrap_or(&0) as usize).div_ceil(page);
        let lengths = lengths.to_vec();
        Self {
            page,
            gap: 0,
            listed,
            next_n,
            lengths,
            per_sequence: false,
            ids: None,
            wild: false,
            csr: None,
        }
    }

    pub fn csr(csr: Csr, page: usize, next_n: usize, lengths: &[i32]) -> Self {
        Self { per_sequence: true, csr: Some(csr), ..Self::new(page, next_n, lengths) }
    }

    /// The offsets, pages and last pages' lengths that a dense table becomes.
    fn compressed(&self, table: &[i32]) -> [Vec<i32>; 3] {
        let (mut offsets, mut pages, mut last) = (vec![1], vec![-1], Vec::new());
        for (sequence, &length) in self.lengths.iter().enumerate() {
            pages.extend(&table[sequence * self.listed..][..(length as usize).div_ceil(self.page)]);
            offsets.push(pages.len() as i32);
            last.push((length - 1).rem_euclid(self.page as i32) + 1);
        }
        [offsets, pages, last]
    }

    fn sequences(&self) -> usize {
        self.lengths.len() / if self.per_sequence { 1 } else { self.next_n }
    }

    /// Neighbours with equal ids get equal rows.
    fn table(&self, pages: usize, rng: &mut Rng) -> Vec<i32> {
        let mut table = Vec::new();
        for sequence in 0..self.sequences() {
            if self
                .ids
                .as_ref()
                .is_some_and(|ids| sequence > 0 && ids[sequence - 1] == ids[sequence])
            {
                table.extend_from_within(table.len() - self.listed..);
                continue;
            }
            table.extend((0..self.listed).map(|_| match self.wild && rng.bool() {
                true => [-1, i32::MIN, pages as i32, i32::MAX][rng.usize(..4)],
                false => rng.usize(..pages) as i32,
            }));
        }
        table
    }

    fn length(&self, row: usize) -> usize {
        let (sequence, later_rows) = (row / self.next_n, self.next_n - 1 - row % self.next_n);
        let length = match self.per_sequence {
            true => i64::from(self.lengths[sequence]) - later_rows as i64,
            false => self.lengths[row].into(),
        };
        length.clamp(0, (self.listed * self.page) as i64) as usize
    }
}

#[derive(Clone, Debug)]
pub struct Case {
    pub heads: usize,
    pub head_size: usize,
    pub form: Form,
    pub data: Data,
    pub output: DType,
    /// Columns that count from each row's start.
    pub relative_cols: Option<usize>,
    pub fill: bool,
    /// Of every input but the cache.
    pub layout: Layout,
    pub out_layout: Layout,
    /// Whether the queries of a sequence are the first few of a longer list.
    pub sliced_queries: bool,
    /// Whether heads and keys have a scale for each 32 values.
    pub is_mxfp8: bool,
    /// Of ranges, lengths, page numbers and ids.
    pub indices: DType,
}

impl Case {
    pub fn new(heads: usize, head_size: usize, form: Form) -> Self {
        Self {
            heads,
            head_size,
            form,
            data: Data::Exact,
            output: F32,
            relative_cols: None,
            fill: true,
            layout: Layout::ROWS,
            out_layout: Layout::ROWS,
            sliced_queries: false,
            is_mxfp8: false,
            indices: I32,
        }
    }

    pub fn generate(&self) -> Inputs {
        let rng = &mut Rng::with_seed(7);
        let (count, table, seen): (_, _, Vec<Vec<usize>>) = match &self.form {
            Form::Ranged(count, ranges) => {
                let within = |bound: i32| (bound.max(0) as usize).min(*count);
                let keys = |&[start, end]: &[i32; 2]| (within(start)..within(end)).collect();
                (*count, Vec::new(), ranges.iter().map(keys).collect())
            }
            Form::Paged(paging @ Paging { page, listed, next_n, .. }) => {
                let pages = 2 * listed + 3;
                let table = paging.table(pages, rng);
                let stored = |row: usize, key: usize| {
                    let number = table[row / next_n * listed + key / page].max(0) as usize;
                    number.min(pages - 1) * page + key % page
                };
                let keys = |row| (0..paging.length(row)).map(|key| stored(row, key)).collect();
                let seen = (0..paging.sequences() * next_n).map(keys).collect();
                (pages * page, table, seen)
            }
        };
        // A key that no row sees is NaN throughout.
        let mut keys = vec![None; count];
        for &key in seen.iter().flatten() {
            keys[key].get_or_insert_with(|| match self.data {
                Data::Exact => (rng.usize(..VECTORS), 2_f64.powi(rng.i32(-3..=3))),
                Data::Gaussian => (rng.usize(..VECTORS), f64::from(0.5 + rng.f32())),
            });
        }
        Inputs {
            case: self.clone(),
            q: Array::random(E4M3, &[seen.len(), self.heads, self.head_size], self.data, rng),
            weights: Array::random(F32, &[seen.len(), self.heads], self.data, rng),
            vectors: Array::random(E4M3, &[VECTORS, self.head_size], self.data, rng),
            keys,
            table,
            seen,
        }
    }

    /// What MXFP8 multiplies a value of a head by, as a power of two. A key's is the opposite, so the
    /// logits are those without. A row's scales lie too far apart for any one scale to stand in.
    fn block_exponent(block: usize) -> i32 {
        [0, 40, -25, 9][block]
    }

    /// The word for a vector with this common scale, with NaN in the spare bytes.
    fn word(&self, scale: f64, sign: i32) -> i32 {
        let code = |block| match block * 32 < self.head_size && !scale.is_nan() {
            true => (127 + scale.log2() as i32 + sign * Self::block_exponent(block)) as u8,
            false => 0xff,
        };
        i32::from_le_bytes(std::array::from_fn(code))
    }

    /// The common scale of one head of a row.
    fn head_scale(&self, row: usize, head: usize) -> f64 {
        if self.is_mxfp8 { [1.0, 0.5, 2.0][(row + head) % 3] } else { 1.0 }
    }
}

pub struct Inputs {
    pub case: Case,
    pub q: Array,
    pub weights: Array,
    pub vectors: Array,
    /// Each stored key's vector and scale.
    pub keys: Vec<Option<(usize, f64)>>,
    table: Vec<i32>,
    /// The stored keys that each row sees.
    pub seen: Vec<Vec<usize>>,
}

impl Inputs {
    fn row_logits(&self, row: usize) -> Vec<f64> {
        let score = |vector: usize| -> f64 {
            let key = self.vectors.row(0, vector);
            let head = |(head, weight): (usize, &f64)| {
                let (query, mut product, mut index) = (self.q.row(row, head), 0.0, 0);
                // Iterators are several times slower in unoptimised builds.
                while index < key.len() {
                    product += query[index] * key[index];
                    index += 1;
                }
                self.case.head_scale(row, head) * weight * if product < 0.0 { 0.0 } else { product }
            };
            self.weights.row(0, row).iter().enumerate().map(head).sum()
        };
        let mut scores = [None; VECTORS];
        let logit = |&key: &usize| {
            let (vector, scale) = self.keys[key].unwrap();
            *scores[vector].get_or_insert_with(|| score(vector)) * scale
        };
        self.seen[row].iter().map(logit).collect()
    }

    /// NaN stands for an element that is left alone.
    pub fn expected_logits(&self) -> Array {
        let Case { output, relative_cols, fill, .. } = self.case;
        let (cols, is_absolute) = match &self.case.form {
            Form::Ranged(count, _) => (relative_cols.unwrap_or(*count), relative_cols.is_none()),
            Form::Paged(paging) => (relative_cols.unwrap_or(paging.listed * paging.page), false),
        };
        let outside = if fill { f64::NEG_INFINITY } else { f64::NAN };
        let mut values = vec![outside; self.seen.len() * cols];
        for (row, seen) in self.seen.iter().enumerate().filter(|(_, seen)| !seen.is_empty()) {
            let line = &mut values[row * cols..][if is_absolute { seen[0] } else { 0 }..cols];
            line.iter_mut().zip(self.row_logits(row)).for_each(|(to, x)| *to = round(x, output));
        }
        Array { dtype: output, shape: vec![self.seen.len(), cols], values }
    }

    pub fn expected_top_k(&self, k: usize, physical: bool) -> Array {
        let mut values = Vec::new();
        for (row, seen) in self.seen.iter().enumerate() {
            let logits = self.row_logits(row);
            let size = |at: usize| if logits[at].is_nan() { f64::NAN } else { logits[at] + 0.0 };
            let mut chosen: Vec<_> = (0..seen.len()).collect();
            chosen.sort_by(|&a, &b| size(b).total_cmp(&size(a)));
            chosen.truncate(k);
            chosen.sort_unstable();
            values.extend(chosen.iter().map(|&at| if physical { seen[at] } else { at } as f64));
            values.resize((row + 1) * k, -1.0);
        }
        Array { dtype: I32, shape: vec![self.seen.len(), k], values }
    }

    fn key_value(&self, key: usize, index: usize) -> f64 {
        self.keys[key].map_or(f64::NAN, |(vector, _)| self.vectors.row(0, vector)[index])
    }

    fn key_scale(&self, key: usize) -> f64 {
        self.keys[key].map_or(f64::NAN, |(_, scale)| scale)
    }

    fn cache_bytes(&self, paging: &Paging) -> Vec<u8> {
        let size = self.case.head_size;
        let code = |&value: &f64| ferrogemm::E4M3::from_f32(value as f32).to_bits();
        let (codes, dead): (Vec<_>, _) =
            (self.vectors.values.iter().map(code).collect(), [0x7f; 128]);
        let mut bytes = Vec::new();
        for first in (0..self.keys.len()).step_by(paging.page) {
            bytes.resize(bytes.len() + paging.gap, 0xff);
            for key in &self.keys[first..][..paging.page] {
                bytes.extend(&key.map_or(&dead[..], |(vector, _)| &codes[vector * size..])[..size]);
            }
            let scales = (first..first + paging.page).map(|key| self.key_scale(key));
            bytes.extend(scales.flat_map(|scale| match self.case.is_mxfp8 {
                true => self.case.word(scale, -1).to_le_bytes(),
                false => (scale as f32).to_le_bytes(),
            }));
        }
        bytes
    }

    pub fn place(&self, stream: &Stream) -> PlacedInputs {
        let Case { heads, head_size, layout, .. } = self.case;
        let place = |array: &Array| Placed::input(stream, array, layout);
        let integers = |shape: &[usize], values: &[i32]| {
            let values = values.iter().map(|&value| widened(value, self.case.indices)).collect();
            place(&Array { dtype: self.case.indices, shape: shape.to_vec(), values })
        };
        let count = self.keys.len();
        let (q, cache, parts) = match &self.case.form {
            Form::Ranged(_, ranges) => {
                let values = (0..count * head_size)
                    .map(|index| self.key_value(index / head_size, index % head_size))
                    .collect();
                let values = Array { dtype: E4M3, shape: vec![count, head_size], values };
                let word = |key| self.case.word(self.key_scale(key), -1).into();
                let scales = match self.case.is_mxfp8 {
                    true => Array::from_fn(I32, &[count], word),
                    false => Array::from_fn(F32, &[count], |key| self.key_scale(key)),
                };
                let bounds = |side: usize| {
                    let bounds: Vec<_> = ranges.iter().map(|range| range[side]).collect();
                    integers(&[ranges.len()], &bounds)
                };
                (place(&self.q), None, vec![place(&values), place(&scales), bounds(0), bounds(1)])
            }
            Form::Paged(paging) => {
                let shape = [paging.sequences(), paging.next_n];
                let mut parts = match paging.csr {
                    Some(_) => paging
                        .compressed(&self.table)
                        .map(|part| integers(&[part.len()], &part))
                        .into(),
                    None => vec![
                        integers(&[shape[0], paging.listed], &self.table),
                        integers(
                            &shape[..if paging.per_sequence { 1 } else { 2 }],
                            &paging.lengths,
                        ),
                    ],
                };
                parts.extend(paging.ids.iter().map(|ids| integers(&shape[..1], ids)));
                let spare = usize::from(self.case.sliced_queries);
                let unused = vec![f64::NAN; spare * heads * head_size];
                let sequences = self.q.values.chunks(paging.next_n * heads * head_size);
                let q = Array {
                    dtype: E4M3,
                    shape: vec![shape[0] * (shape[1] + spare), heads, head_size],
                    values: sequences.flat_map(|queries| [queries, &unused].concat()).collect(),
                };
                (place(&q), Some(stream.upload(&self.cache_bytes(paging)).unwrap()), parts)
            }
        };
        let (case, stream, weights) = (self.case.clone(), stream.clone(), place(&self.weights));
        let word = |at| case.word(case.head_scale(at / heads, at % heads), 1).into();
        let words = Array::from_fn(I32, &self.weights.shape, word);
        let q_words = case.is_mxfp8.then(|| place(&words));
        PlacedInputs { case, stream, q, q_words, weights, cache, parts }
    }
}

pub struct PlacedInputs {
    case: Case,
    stream: Stream,
    q: Placed,
    q_words: Option<Placed>,
    pub weights: Placed,
    cache: Option<Buffer<u8>>,
    /// The other tensors of the keys, in the order that their constructor takes them.
    pub parts: Vec<Placed>,
}

impl PlacedInputs {
    pub fn q(&self) -> Tensor<'_> {
        let q = self.q.tensor();
        let Form::Paged(paging) = &self.case.form else { return q };
        let (&[_, heads, size], &[row, head, value]) = (q.shape(), q.strides()) else { panic!() };
        let sequence = row * (paging.next_n + usize::from(self.case.sliced_queries));
        let shape = [paging.sequences(), paging.next_n, heads, size];
        q.as_strided(0, &shape, &[sequence, row, head, value]).unwrap()
    }

    fn queries(&self) -> Operand<'_> {
        let Some(words) = self.q_words.as_ref().map(Placed::tensor) else { return self.q().into() };
        let Form::Paged(paging) = &self.case.form else { return Operand::scaled(self.q(), words) };
        let (shape, &[row, head]) =
            ([paging.sequences(), paging.next_n, self.case.heads], words.strides())
        else {
            panic!()
        };
        Operand::scaled(
            self.q(),
            words.as_strided(0, &shape, &[row * shape[1], row, head]).unwrap(),
        )
    }

    pub fn cache(&self) -> Tensor<'_> {
        let (Form::Paged(paging), Some(cache)) = (&self.case.form, &self.cache) else { panic!() };
        let key_bytes = self.case.head_size + 4;
        let step = paging.gap + paging.page * key_bytes;
        let shape = [cache.len() / step, paging.page, 1, key_bytes];
        let bytes = cache.tensor(&[cache.len()]).unwrap();
        bytes.as_strided(paging.gap, &shape, &[step, key_bytes, key_bytes, 1]).unwrap()
    }

    pub fn keys(&self) -> IndexerKeys<'_> {
        let parts: Vec<_> = self.parts.iter().map(Placed::tensor).collect();
        let Form::Paged(paging) = &self.case.form else {
            return IndexerKeys::ranged(parts[0], parts[1], parts[2], parts[3]);
        };
        let keys = match paging.csr {
            None => IndexerKeys::paged(self.cache(), parts[0], parts[1]),
            Some(csr) => {
                let last = matches!(csr, Csr::LastLengths).then_some(parts[2]);
                IndexerKeys::from_page_table(self.cache(), PageTable::csr(parts[0], parts[1], last))
            }
        };
        paging.ids.as_ref().map_or(keys, |_| keys.sequence_ids(*parts.last().unwrap()))
    }

    pub fn logits(&self, shape: &[usize]) -> Array {
        let Case { output, out_layout, relative_cols, fill, .. } = self.case;
        let mut out = Placed::blank(&self.stream, output, shape, out_layout);
        IndexerLogits::new(self.queries(), self.weights.tensor(), self.keys())
            .relative(relative_cols.is_some())
            .fill(fill)
            .run(&self.stream, out.tensor_mut())
            .unwrap();
        out.read()
    }

    pub fn top_k(&self, k: usize, physical: bool, scratch_bytes: usize) -> Array {
        let stale = Array::filled(I32, &[self.weights.initial.shape[0], k], -7.0);
        let mut out = Placed::output(&self.stream, &stale, self.case.out_layout);
        IndexerTopK::new(self.queries(), self.weights.tensor(), self.keys())
            .physical(physical)
            .scratch_bytes(scratch_bytes)
            .run(&self.stream, out.tensor_mut())
            .unwrap();
        out.read()
    }
}

//! From a weight's scales as a file has them to the blocks that a GEMM takes.

use crate::Result;
use crate::layout::module_of;
use crate::scheme::Scheme;
use crate::stored::Stored;

pub(crate) const BLOCK: usize = 128;
const SMALL_BLOCK: usize = 32;
/// A block as long as any axis, and a multiple of every other.
pub(crate) const WHOLE: usize = 1 << (usize::BITS - 1);
/// What the shape of the scales may mean where the config is silent.
const USUAL_BLOCKS: [[usize; 2]; 3] = [[BLOCK; 2], [SMALL_BLOCK; 2], [64; 2]];

/// The FP32 numbers that multiply the values of an FP8 weight.
#[derive(Clone, Debug)]
pub struct Scales {
    pub(crate) stored: Stored,
    /// The rows and columns of one matrix of values.
    matrix: [usize; 2],
    stored_block: [usize; 2],
    /// Stored blocks start afresh after so many rows.
    part_rows: usize,
    /// It divides the stored block, so repeating scales loses nothing.
    pub(crate) block: [usize; 2],
    shape: Vec<usize>,
}

/// The names that the scales of `weight` go by, the standard one first.
pub(crate) fn names(weight: &str) -> impl Iterator<Item = String> {
    // ModelOpt names the scales of a stack as if it were a module.
    let last = module_of(weight).map_or(format!("{weight}_weight_scale"), |m| format!("{m}scale"));
    [standard_name(weight), format!("{weight}_scale"), last].into_iter()
}

pub(crate) fn standard_name(weight: &str) -> String {
    format!("{weight}_scale_inv")
}

fn grid([rows, cols]: [usize; 2], [down, across]: [usize; 2]) -> [usize; 2] {
    [rows.div_ceil(down), cols.div_ceil(across)]
}

/// MiMo's fused projection is quantized in one part for each KV head, so that any of them may
/// end in a partial block. Gives the rows of a part, if just one way fits.
fn in_parts(
    [rows, cols]: [usize; 2],
    entries: [usize; 2],
    block: [usize; 2],
    counts: &[usize],
) -> Option<usize> {
    let fits = |&count: &usize| {
        let [down, across] = grid([rows / count, cols], block);
        rows.is_multiple_of(count) && [count * down, across] == entries
    };
    let mut fitting = counts.iter().copied().filter(fits);
    let count = fitting.next()?;
    fitting.all(|other| other == count).then_some(rows / count)
}

impl Scales {
    pub(crate) fn new(values: &Stored, stored: Stored, scheme: &Scheme) -> Result<Self> {
        let Some((batch, &matrix)) = values.shape.split_last_chunk().filter(|_| values.len() > 0)
        else {
            return Err(values.misshapen("a matrix"));
        };
        if !stored.dtype.can_scale() {
            return Err(stored.mistyped("F32, BF16, F16, F8_E8M0 or U8"));
        }
        let entries = match stored.shape.strip_prefix(batch) {
            _ if stored.len() == 1 => Some([1, 1]),
            Some([]) => Some([1, 1]),
            Some(&[rows]) => Some([rows, 1]),
            Some(&[rows, cols] | &[rows, 1, cols, 1]) => Some([rows, cols]),
            _ => None,
        };
        let blocks = if scheme.blocks.is_empty() { &USUAL_BLOCKS[..] } else { &scheme.blocks };
        let block_of = |entries| {
            [[WHOLE; 2], [1, WHOLE]]
                .into_iter()
                .chain(blocks.iter().flat_map(|&[down, across]| [[down, across], [1, across]]))
                .find(|&block| grid(matrix, block) == entries)
        };
        let (stored_block @ [down, across], part_rows) = (entries.and_then(block_of))
            // transformers saves an expert's scales without their axes of size 1.
            .or_else(|| match stored.shape.strip_prefix(batch) {
                Some(&[cols]) => block_of([1, cols]),
                _ => None,
            })
            .map(|block| (block, matrix[0]))
            .or_else(|| {
                let entries = entries.filter(|_| values.name.ends_with("qkv_proj.weight"))?;
                Some((blocks[0], in_parts(matrix, entries, blocks[0], &scheme.attention_parts)?))
            })
            .ok_or_else(|| {
                stored.error(format!(
                    "expected shape {:?}, or one scale for each row or in all, for a weight of \
                     shape {:?}, got {:?}",
                    [batch, &grid(matrix, blocks[0])].concat(),
                    values.shape,
                    stored.shape
                ))
            })?;
        let down = if down.is_multiple_of(BLOCK) && part_rows == matrix[0] { BLOCK } else { 1 };
        let block = match [BLOCK, SMALL_BLOCK].into_iter().find(|&size| across.is_multiple_of(size))
        {
            _ if [down, across] == [1, WHOLE] => [1, WHOLE],
            Some(BLOCK) => [down, BLOCK],
            Some(across) => [1, across],
            None => return Err(stored.error(format!("no kernel takes blocks of {across} along K"))),
        };
        let shape = [batch, &grid(matrix, block)].concat();
        Ok(Self { stored, matrix, stored_block, part_rows, block, shape })
    }

    /// Their name in the file.
    pub fn stored_name(&self) -> &str {
        &self.stored.name
    }

    /// The shape of what [`Scales::read`] gives. The blocks are 128x128, 1x128, 1x32 or whole rows.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Reads them, repeating those that cover several blocks.
    pub fn read(&self) -> Result<Vec<f32>> {
        let stored = self.stored.read_finite()?;
        let [rows, cols] = grid(self.matrix, self.block);
        let [part_height, stored_cols] = grid([self.part_rows, self.matrix[1]], self.stored_block);
        let (parts, across) =
            (self.matrix[0] / self.part_rows, self.stored_block[1] / self.block[1]);
        let mut scales = Vec::new();
        let count = self.shape.iter().product();
        scales.try_reserve_exact(count).map_err(|error| self.stored.error(error))?;
        for line in 0..count / cols {
            let (matrix, row) = (line / rows, line % rows * self.block[0]);
            let part = matrix * parts + row / self.part_rows;
            let stored_row = part * part_height + row % self.part_rows / self.stored_block[0];
            // One scale may serve a whole stack.
            let first = stored_row * stored_cols % stored.len();
            scales.extend((0..cols).map(|col| stored[first + col / across]));
        }
        Ok(scales)
    }
}

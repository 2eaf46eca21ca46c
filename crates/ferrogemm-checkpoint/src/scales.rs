//! From a weight's scales as a file has them to the blocks that a GEMM takes.

use crate::Result;
use crate::stored::Stored;

pub(crate) const BLOCK: usize = 128;
const SMALL_BLOCK: usize = 32;
/// A block as long as any axis, and a multiple of every other.
const WHOLE: usize = 1 << (usize::BITS - 1);
/// What the shape of the scales may mean where the config is silent.
const USUAL_BLOCKS: [[usize; 2]; 3] = [[BLOCK; 2], [SMALL_BLOCK; 2], [64; 2]];

/// The FP32 numbers that multiply the values of an FP8 weight.
#[derive(Clone, Debug)]
pub struct Scales {
    pub(crate) stored: Stored,
    /// The rows and columns of one matrix of values.
    matrix: [usize; 2],
    stored_block: [usize; 2],
    /// It divides the stored block, so repeating scales loses nothing.
    pub(crate) block: [usize; 2],
    shape: Vec<usize>,
}

/// The names that the scales of `weight` go by, the standard one first.
pub(crate) fn names(weight: &str) -> impl Iterator<Item = String> {
    let short = weight.strip_suffix("weight").filter(|rest| rest.is_empty() || rest.ends_with('.'));
    let long = [standard_name(weight), format!("{weight}_scale")];
    long.into_iter().chain(short.map(|module| format!("{module}scale")))
}

pub(crate) fn standard_name(weight: &str) -> String {
    format!("{weight}_scale_inv")
}

fn grid([rows, cols]: [usize; 2], [down, across]: [usize; 2]) -> [usize; 2] {
    [rows.div_ceil(down), cols.div_ceil(across)]
}

impl Scales {
    pub(crate) fn new(values: &Stored, stored: Stored, declared: &[[usize; 2]]) -> Result<Self> {
        let Some((batch, &matrix)) = values.shape.split_last_chunk().filter(|_| values.len() > 0)
        else {
            return Err(values.error(format!("expected a matrix, got shape {:?}", values.shape)));
        };
        if !stored.dtype.can_scale() {
            let found = stored.dtype.name;
            return Err(
                stored.error(format!("expected F32, BF16, F16, F8_E8M0 or U8, got {found}"))
            );
        }
        let entries = match stored.shape.strip_prefix(batch) {
            _ if stored.len() == 1 => Some([1, 1]),
            Some([]) => Some([1, 1]),
            Some(&[rows]) => Some([rows, 1]),
            Some(&[rows, cols] | &[rows, 1, cols, 1]) => Some([rows, cols]),
            _ => None,
        };
        let blocks = if declared.is_empty() { &USUAL_BLOCKS } else { declared };
        let block_of = |entries| {
            [[WHOLE; 2], [1, WHOLE]]
                .into_iter()
                .chain(blocks.iter().flat_map(|&[down, across]| [[down, across], [1, across]]))
                .find(|&block| grid(matrix, block) == entries)
        };
        let stored_block @ [down, across] = (entries.and_then(block_of))
            // transformers saves an expert's scales without their axes of size 1.
            .or_else(|| match stored.shape.strip_prefix(batch) {
                Some(&[cols]) => block_of([1, cols]),
                _ => None,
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
        let down = if down.is_multiple_of(BLOCK) { BLOCK } else { 1 };
        let block = match [BLOCK, SMALL_BLOCK].into_iter().find(|&size| across.is_multiple_of(size))
        {
            _ if [down, across] == [1, WHOLE] => [1, WHOLE],
            Some(BLOCK) => [down, BLOCK],
            Some(across) => [1, across],
            None => return Err(stored.error(format!("no kernel takes blocks of {across} along K"))),
        };
        let shape = [batch, &grid(matrix, block)].concat();
        Ok(Self { stored, matrix, stored_block, block, shape })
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
        let stored = self.stored.dtype.decode(&self.stored.read(0, self.stored.len())?);
        if !stored.iter().all(|scale| scale.is_finite()) {
            return Err(self.stored.error("it holds a NaN or an infinity"));
        }
        let [rows, cols] = grid(self.matrix, self.block);
        let [stored_rows, stored_cols] = grid(self.matrix, self.stored_block);
        let [down, across] = [0, 1].map(|axis| self.stored_block[axis] / self.block[axis]);
        let entry = |index: usize| {
            let (matrix, row, col) = (index / cols / rows, index / cols % rows, index % cols);
            // One scale may serve a whole stack.
            stored
                [((matrix * stored_rows + row / down) * stored_cols + col / across) % stored.len()]
        };
        Ok((0..self.shape.iter().product()).map(entry).collect())
    }
}

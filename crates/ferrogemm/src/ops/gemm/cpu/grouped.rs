//! Grouped products on the host: one dense product for each segment of rows.

use std::ops::Range;

use super::dense;
use crate::cpu::element::read_index;
use crate::cpu::lines;
use crate::format::{Factor, Scales};
use crate::ops::gemm::job::{Groups, Product, RowForm};
use crate::tensor::Matrices;
use crate::{Result, Settings};

/// Live rows, and the padding after them. `gemm/schedule/segments.cuh` follows the same rules.
struct Segment {
    group: usize,
    /// The matrix of `a`, and of the output.
    matrix: usize,
    rows: Range<usize>,
    padding_end: usize,
}

/// # Safety
/// `groups` must describe host memory.
unsafe fn segments(groups: &Groups, count: usize, rows: usize) -> Vec<Segment> {
    // SAFETY: validation checked the number of entries that each form reads.
    let entry = |index| unsafe { read_index(&groups.entries, [0, index]) };
    let row = |index| usize::try_from(entry(index)).unwrap_or(0).min(rows);
    let aligned = |row: usize| row.next_multiple_of(groups.alignment).min(rows);
    let mut segments = Vec::new();
    match groups.form {
        RowForm::Labels => {
            // Dead rows make one run whatever their labels, so zeros only ever follow a group.
            let label = |row| usize::try_from(entry(row)).ok().filter(|&group| group < count);
            let mut start = 0;
            while start < rows {
                let group = label(start);
                let end = (start..rows).find(|&row| label(row) != group).unwrap_or(rows);
                let live = start..if group.is_some() { end } else { start };
                segments.push(Segment {
                    group: group.unwrap_or(0),
                    matrix: 0,
                    rows: live,
                    padding_end: end,
                });
                start = end;
            }
        }
        RowForm::Ends | RowForm::Offsets => {
            let has_start = groups.form == RowForm::Offsets;
            let mut reached = if has_start { row(0) } else { 0 };
            for group in 0..count {
                let start = aligned(reached);
                reached = reached.max(row(group + usize::from(has_start)));
                segments.push(Segment {
                    group,
                    matrix: 0,
                    rows: start..reached.max(start),
                    padding_end: if group + 1 == count { rows } else { aligned(reached) },
                });
            }
        }
        RowForm::Counts => {
            segments.extend((0..count).map(|group| Segment {
                group,
                matrix: group,
                rows: 0..row(group),
                padding_end: rows,
            }));
        }
    }
    segments
}

/// One matrix of a stack, from `row` down.
fn from_row(stack: Matrices, matrix: usize, row: usize) -> Matrices {
    Matrices { address: stack.address_of(matrix, row, 0), ..stack }
}

fn factor_from_row(factor: Factor, matrix: usize, row: usize) -> Factor {
    let scales = factor.scales.map(|scales| Scales {
        of_tensor: scales.of_tensor.map(|scale| from_row(scale, matrix, 0)),
        ..scales.of_blocks(|entries| from_row(entries, matrix, row / scales.rows_per_scale()))
    });
    Factor { values: from_row(factor.values, matrix, row), scales }
}

/// # Safety
/// Both must describe host memory, with an output that nothing else uses.
pub(crate) unsafe fn run(product: &Product, groups: &Groups, settings: Settings) -> Result<()> {
    const ZEROS: [f32; 256] = [0.0; 256];
    // SAFETY: passed on from the caller; segments lie within the tensors.
    unsafe {
        for Segment { group, matrix, rows, padding_end } in
            segments(groups, product.batch, product.m)
        {
            dense::run(
                &Product {
                    batch: 1,
                    m: rows.len(),
                    a: factor_from_row(product.a, matrix, rows.start),
                    b: factor_from_row(product.b, group, 0),
                    out: from_row(product.out, matrix, rows.start),
                    ..*product
                },
                settings,
            )?;
            for row in rows.end..rows.end.next_multiple_of(groups.zeros_alignment).min(padding_end)
            {
                for cols in lines::pieces(0..product.n, ZEROS.len()) {
                    lines::write(&product.out, [matrix, row, cols.start], &ZEROS[..cols.len()]);
                }
            }
        }
    }
    Ok(())
}

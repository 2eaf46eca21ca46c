//! Products whose rows come in groups, each with its own weights: the experts of an MoE layer.

use super::arguments::{check_disjoint_from_operands, usual_output_type};
use super::dispatch::Planned;
use super::job::{GemmJob, Grouping, Groups, Product, RowForm};
use crate::format::{Factor, Role};
use crate::op::{Job, Operation, Output};
use crate::tensor::{Matrices, check};
use crate::{Device, Operand, Result, Stream, Tensor, TensorMut};

/// Which rows belong to which group. The tensor holds `i32`s or `i64`s on the stream's device and is read
/// there, so a captured graph follows its changes. No value in it can cause an access out of bounds.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum RowGroups<'a> {
    /// `[M]`: each row's group. Any value outside `0..G`, such as -1, marks a dead row. Labels may
    /// come in any order, but every run of equal ones reads its weights anew.
    Labels(Tensor<'a>),
    /// `[G + 1]`: group `g` has rows `offsets[g]..offsets[g + 1]`. An offset counts as at most `M`
    /// and at least the largest before it.
    Offsets(Tensor<'a>),
    /// The first group starts at row 0, and each other one at the previous end rounded up.
    Ends {
        /// `[G]`: the row after each group's last, clamped like offsets.
        ends: Tensor<'a>,
        /// What starts are rounded up to. One means no padding.
        alignment: usize,
    },
    /// `[G]`: `a` is `[G, M, K]` and the output `[G, M, N]`, and this many rows of each matrix
    /// are live. A count is clamped to `0..=M`.
    Counts(Tensor<'a>),
}

/// `out[rows of g] = a[rows of g] @ b[g]` for every group `g`.
///
/// `a` is `[M, K]`, `b` is `[G, K, N]` and the output `[M, N]`, with the types and scales of
/// [`Gemm`](crate::Gemm). Dead rows and their scales may hold anything, take next to no time, and
/// leave their output rows as they were.
///
/// ```
/// use ferrogemm::{GroupedGemm, RowGroups, Stream, Tensor, TensorMut, bf16};
///
/// let tokens = [1.0, 2.0, 3.0].map(bf16::from_f32);
/// let weights = [10.0, 100.0].map(bf16::from_f32);
/// let labels = RowGroups::Labels(Tensor::from_slice(&[1, -1, 0], &[3])?);
/// let mut out = [0.5_f32; 3];
/// GroupedGemm::new(Tensor::from_slice(&tokens, &[3, 1])?, Tensor::from_slice(&weights, &[2, 1, 1])?, labels)
///     .run(&Stream::cpu(), TensorMut::from_slice(&mut out, &[3, 1])?)?;
/// assert_eq!(out, [100.0, 0.5, 30.0]);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct GroupedGemm<'a> {
    a: Operand<'a>,
    b: Operand<'a>,
    groups: RowGroups<'a>,
    expected_rows: Option<usize>,
    zeros_alignment: usize,
}

impl<'a> GroupedGemm<'a> {
    /// The product of each group's rows of `a` with its matrix of `b`.
    pub fn new(
        a: impl Into<Operand<'a>>,
        b: impl Into<Operand<'a>>,
        groups: RowGroups<'a>,
    ) -> Self {
        Self { a: a.into(), b: b.into(), groups, expected_rows: None, zeros_alignment: 1 }
    }

    /// The typical number of live rows in a group. It steers the choice of kernel and bounds
    /// nothing. Without it, all rows but the likely padding are taken to be live and evenly spread.
    pub fn expected_rows(self, rows: usize) -> Self {
        Self { expected_rows: Some(rows), ..self }
    }

    /// Writes zeros to the padding after each group, up to the next multiple of `alignment` rows
    /// or the start of the next group. Dead rows that follow no group are left alone.
    pub fn zero_padding(self, alignment: usize) -> Self {
        Self { zeros_alignment: alignment, ..self }
    }

    /// Computes into `out`, in BF16, FP16 or FP32.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [out])
    }

    /// Whether each group has its own matrix of `a` and of the output.
    fn is_stacked(&self) -> bool {
        matches!(self.groups, RowGroups::Counts(_))
    }

    /// Groups, M, N and K.
    fn sizes(&self) -> Result<[usize; 4]> {
        let (a, b) = (&self.a.values, &self.b.values);
        let [count, b_k, n] = check::sizes("b", b, "[G, K, N]")?;
        let k = b_k.saturating_mul(self.b.values_per_element());
        let stored_k = self.a.stored_depth(k, "b", b)?;
        let m = match (a.shape(), self.is_stacked()) {
            (&[m, a_k], false) if a_k == stored_k => m,
            (&[stack, m, a_k], true) if (stack, a_k) == (count, stored_k) => m,
            (_, false) => return Err(check::wrong_shape("a", format!("shape [M, {stored_k}]"), a)),
            (_, true) => {
                return Err(check::wrong_shape("a", format!("shape [{count}, M, {stored_k}]"), a));
            }
        };
        Ok([count, m, n, k])
    }
}

impl Operation<1> for GroupedGemm<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        let [count, m, n, _] = self.sizes()?;
        let shape = &[count, m, n][usize::from(!self.is_stacked())..];
        Ok([Output::new(usual_output_type(&self.a), shape)])
    }

    fn validate(&self, [out]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        self.job(out, device)
    }
}

impl Planned for GroupedGemm<'_> {
    fn job(&self, out: &Tensor<'_>, device: Device) -> Result<GemmJob> {
        let ([count, m, n, k], is_stacked) = (self.sizes()?, self.is_stacked());
        let [a_factor, b_factor] = Factor::pair(&self.a, &self.b, device)?;
        if let Some((scales, view)) = a_factor.scales.zip(self.a.scales)
            && !is_stacked
            && scales.rows_per_scale() > 1
            && scales.entries.row_stride != 0
        {
            return Err(check::wrong_shape(
                Role::A.scales,
                format!("scales for each of the {m} rows"),
                &view,
            ));
        }
        check::output("out", out, device, check::FLOATS)?;
        check::shape("out", out, &[count, m, n][usize::from(!is_stacked)..])?;

        let (form, name, entries, len, alignment) = match &self.groups {
            RowGroups::Labels(labels) => (RowForm::Labels, "labels", labels, m, 1),
            RowGroups::Offsets(offsets) => (RowForm::Offsets, "offsets", offsets, count + 1, 1),
            RowGroups::Ends { ends, alignment } => (RowForm::Ends, "ends", ends, count, *alignment),
            RowGroups::Counts(counts) => (RowForm::Counts, "counts", counts, count, 1),
        };
        check::input(name, entries, device, check::INDICES)?;
        check::shape(name, entries, &[len])?;
        check::alignment("alignment", alignment)?;
        check::alignment("zero_padding", self.zeros_alignment)?;
        check_disjoint_from_operands(out, &self.a, &self.b)?;
        check::disjoint("out", out, &[(name, Some(entries))])?;

        let product = Product::plain([count, m, n, k], a_factor, b_factor, Matrices::of(out));
        let all_rows = if is_stacked { m * count } else { m };
        // A padded group wastes half of its alignment on average.
        let padding = count.saturating_mul(alignment.max(self.zeros_alignment) / 2);
        let unpadded_rows = all_rows - padding.min(all_rows / 2);
        let groups = Groups {
            form,
            entries: Matrices::of(entries),
            first_label: 0,
            alignment,
            zeros_alignment: self.zeros_alignment,
            expected_total: self
                .expected_rows
                .map_or(unpadded_rows, |rows| rows.saturating_mul(count).min(all_rows)),
            is_settled: false,
            is_shuffled: false,
        };
        Ok(GemmJob { grouping: Grouping::Rows(groups), ..product.job() })
    }
}

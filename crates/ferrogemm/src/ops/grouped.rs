//! Products whose rows come in groups, each with its own weights: the experts of an MoE layer.

use super::check;
use super::gemm::Product;
use super::matrices::Matrices;
use super::operand::{Factor, Operand, Role};
use crate::plan::gemm::GemmPlan;
use crate::plan::gemm::problem::Resources;
use crate::{DType, Device, DeviceSpec, Result, Settings, Stream, Tensor, TensorMut, cpu, launch};

/// Which rows belong to which group. The tensor holds `i32`s on the stream's device and is read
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
    /// or the start of the next group.
    pub fn zero_padding(self, alignment: usize) -> Self {
        Self { zeros_alignment: alignment, ..self }
    }

    /// Computes into `out`, in BF16, FP16 or FP32.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        let (product, groups) = self.validate(&out.as_tensor(), stream.device())?;
        if product.is_empty() {
            return Ok(());
        }
        match stream.queue() {
            Some(queue) if product.needs_decoding(queue.gpu.spec(), &stream.settings()) => {
                launch::mixed::run(queue, stream.settings(), &product, Some(&groups))
            }
            Some(queue) => {
                launch::grouped::grouped_gemm(queue, stream.settings(), &product, &groups)
            }
            // SAFETY: both describe views that are borrowed for this call.
            None => unsafe { cpu::grouped::run(&product, &groups, stream.settings()) },
        }
    }

    /// Every plan that a GPU would choose among. No memory is touched.
    #[doc(hidden)]
    pub fn candidates(
        &self,
        device: &DeviceSpec,
        settings: Settings,
        out: &Tensor<'_>,
    ) -> Result<Vec<GemmPlan>> {
        let (product, groups) = self.validate(out, out.device())?;
        let resources = Resources::new(device, &settings)?;
        let problem = launch::grouped::problem(&product, &groups, resources.path);
        Ok(GemmPlan::candidates(&problem, &resources).collect())
    }

    fn validate(&self, out: &Tensor<'_>, device: Device) -> Result<(Product, Groups)> {
        let (a, b) = (&self.a.values, &self.b.values);
        let [count, b_k, n] = check::sizes("b", b, "[G, K, N]")?;
        let is_stacked = matches!(self.groups, RowGroups::Counts(_));
        let k = b_k.saturating_mul(self.b.values_per_element());
        let stored_k = self.a.stored_depth(k, "b", b)?;
        let m = match (a.shape(), is_stacked) {
            (&[m, a_k], false) if a_k == stored_k => m,
            (&[stack, m, a_k], true) if (stack, a_k) == (count, stored_k) => m,
            (_, false) => return Err(check::wrong_shape("a", format!("shape [M, {stored_k}]"), a)),
            (_, true) => {
                return Err(check::wrong_shape("a", format!("shape [{count}, M, {stored_k}]"), a));
            }
        };
        let [a_factor, b_factor] = Factor::pair(&self.a, &self.b, device)?;
        if let Some((scales, view)) = a_factor.scales.zip(self.a.scales)
            && !is_stacked
            && scales.rows_per_scale > 1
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
            RowGroups::Labels(labels) => (Form::Labels, "labels", labels, m, 1),
            RowGroups::Offsets(offsets) => (Form::Offsets, "offsets", offsets, count + 1, 1),
            RowGroups::Ends { ends, alignment } => (Form::Ends, "ends", ends, count, *alignment),
            RowGroups::Counts(counts) => (Form::Counts, "counts", counts, count, 1),
        };
        check::input(name, entries, device, &[DType::I32])?;
        check::shape(name, entries, &[len])?;
        check::alignment("alignment", alignment)?;
        check::alignment("zero_padding", self.zeros_alignment)?;
        check::disjoint_from_operands(out, &self.a, &self.b)?;
        check::disjoint("out", out, &[(name, Some(entries))])?;

        let product = Product::plain([count, m, n, k], a_factor, b_factor, Matrices::of(out));
        let all_rows = if is_stacked { m * count } else { m };
        // A padded group wastes half of its alignment on average.
        let padding = count.saturating_mul(alignment.max(self.zeros_alignment) / 2);
        let unpadded_rows = all_rows - padding.min(all_rows / 2);
        let groups = Groups {
            form,
            entries: Matrices::of(entries),
            alignment,
            zeros_alignment: self.zeros_alignment,
            expected_total: self
                .expected_rows
                .map_or(unpadded_rows, |rows| rows.saturating_mul(count).min(all_rows)),
            is_settled: false,
        };
        Ok((product, groups))
    }
}

/// The variants of [`RowGroups`], numbered as in `schedule/segments.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Labels,
    Ends,
    Offsets,
    Counts,
}

/// Validated [`RowGroups`], for a [`Product`] whose batch is the groups.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Groups {
    pub form: Form,
    /// One row of `i32`s.
    pub entries: Matrices,
    pub alignment: usize,
    /// One if no padding is to be zeroed.
    pub zeros_alignment: usize,
    /// Live rows of all groups together, as a hint.
    pub expected_total: usize,
    /// Whether the entries were final before the previous kernel let this one start.
    pub is_settled: bool,
}

impl Groups {
    /// How many of `count` groups are likely to have any rows, and how many each of those has.
    pub fn typical(&self, count: usize) -> (usize, usize) {
        let busy_groups = self.expected_total.clamp(1, count.max(1));
        (busy_groups, self.expected_total.div_ceil(busy_groups).max(1))
    }
}

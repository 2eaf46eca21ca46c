//! Seeded tensors on one device. Every device gets the same numbers.

use fastrand::Rng;

use super::array::{Array, encode};
use crate::device::KernelPath;
use crate::jit::KernelSpec;
use crate::op::{Operation, Output};
use crate::{DType, DeviceSpec, Format, Operand, Result, Stream};

/// Makes a sample's inputs and collects its results. On a device that only records kernels it takes
/// no memory and draws no numbers, so calls of any size cost the same.
pub struct Rig {
    stream: Stream,
    random: Rng,
    results: Vec<f32>,
    /// Where the next imaginary array lies, if arrays are that.
    next_address: Option<u64>,
}

/// Values and their scales.
pub(crate) struct Quantized {
    pub values: Array,
    pub scales: Array,
    pub zero_points: Option<Array>,
}

impl Quantized {
    pub fn operand(&self) -> Operand<'_> {
        let operand = Operand::scaled(self.values.view(), self.scales.view());
        self.zero_points.as_ref().map_or(operand, |bytes| operand.zero_points(bytes.view()))
    }
}

impl Rig {
    /// For calls on this stream.
    pub fn new(stream: &Stream) -> Self {
        let is_recording = stream.queue().is_some_and(|queue| queue.gpu.is_recording());
        let next_address = is_recording.then_some(1 << 48);
        Self {
            stream: stream.clone(),
            random: Rng::with_seed(1),
            results: Vec::new(),
            next_address,
        }
    }

    pub(super) fn into_results(self) -> Vec<f32> {
        self.results
    }

    /// Runs an operation into its usual outputs, and keeps them.
    pub(crate) fn run<const N: usize>(
        &mut self,
        operation: &impl Operation<N>,
    ) -> Result<[Array; N]> {
        self.run_into(operation, operation.outputs()?)
    }

    /// The same with a single output of another type.
    pub(crate) fn run_as(&mut self, operation: &impl Operation<1>, dtype: DType) -> Result<()> {
        let [usual] = operation.outputs()?;
        self.run_into(operation, [Output { dtype, ..usual }]).map(drop)
    }

    /// Outputs start as random integers, so that a missing write shows.
    fn run_into<const N: usize>(
        &mut self,
        operation: &impl Operation<N>,
        outputs: [Output; N],
    ) -> Result<[Array; N]> {
        let made = outputs.iter().map(|output| self.integers(output.dtype, &output.shape));
        let mut arrays: [Array; N] =
            made.collect::<Result<Vec<_>>>()?.try_into().expect("there is one for each output");
        operation.dispatch(&self.stream, arrays.each_mut().map(Array::view_mut))?;
        arrays.iter().try_for_each(|array| self.keep(array))?;
        Ok(arrays)
    }

    /// Adds what an array holds now to the results.
    pub(crate) fn keep(&mut self, array: &Array) -> Result<()> {
        self.results.extend(array.download(&self.stream)?);
        Ok(())
    }

    /// Asks a GPU for these kernels, and runs none.
    pub(crate) fn load<Kernel: KernelSpec>(
        &self,
        kernels: impl IntoIterator<Item = Kernel>,
    ) -> Result<()> {
        let Some(queue) = self.stream.queue() else { return Ok(()) };
        kernels.into_iter().try_for_each(|kernel| queue.gpu.function(&kernel).map(drop))
    }

    /// The model of GPU, and the kernels that calls take on it.
    pub(crate) fn gpu(&self) -> Option<(&DeviceSpec, KernelPath)> {
        let spec = self.stream.queue()?.gpu.spec();
        Some((spec, KernelPath::of(spec, &self.stream.settings())))
    }

    /// With so few, even a small product gets large tiles, and several for each block.
    pub(crate) fn use_few_multiprocessors(&mut self) {
        let mut settings = self.stream.settings();
        settings.sm_limit = Some(2);
        self.stream = self.stream.clone().with_settings(settings);
    }

    pub(crate) fn force(&mut self, plan: &str) {
        let mut settings = self.stream.settings();
        settings.force(Some(plan));
        self.stream = self.stream.clone().with_settings(settings);
    }

    /// Other paths keep their own choice.
    pub(crate) fn force_on_hopper(&mut self, plan: &str) {
        if matches!(self.gpu(), Some((_, KernelPath::Hopper))) {
            self.force(plan);
        }
    }

    /// An array of the elements whose bytes `fill` makes. It is told how many numbers they hold.
    pub(crate) fn filled(
        &mut self,
        dtype: DType,
        shape: &[usize],
        fill: impl FnOnce(&mut Rng, usize) -> Vec<u8>,
    ) -> Result<Array> {
        let len = shape.iter().fold(1, |len: usize, &size| len.saturating_mul(size));
        let Some(address) = self.next_address else {
            let bytes = fill(&mut self.random, len * dtype.values_per_element());
            return Array::upload(&self.stream, dtype, shape, &bytes);
        };
        // SAFETY: a rig's arrays go only to its own stream, which records.
        let array = unsafe { Array::imaginary(address, dtype, self.stream.device(), shape)? };
        self.next_address = Some(address + (len * dtype.size()).next_multiple_of(1024) as u64);
        Ok(array)
    }

    pub(crate) fn indices(&mut self, shape: &[usize], indices: &[i32]) -> Result<Array> {
        self.filled(DType::I32, shape, |_, _| {
            indices.iter().flat_map(|index| index.to_le_bytes()).collect()
        })
    }

    pub(crate) fn drawn(
        &mut self,
        dtype: DType,
        shape: &[usize],
        choices: &[f32],
    ) -> Result<Array> {
        self.filled(dtype, shape, |random, count| draw(random, dtype, count, choices))
    }

    /// Their sums are exact in any order.
    pub(crate) fn integers(&mut self, dtype: DType, shape: &[usize]) -> Result<Array> {
        self.drawn(dtype, shape, &[-3.0, -2.0, -1.0, 0.0, 1.0, 2.0, 3.0])
    }

    pub(crate) fn powers_of_two(&mut self, dtype: DType, shape: &[usize]) -> Result<Array> {
        self.drawn(dtype, shape, &[0.125, 0.25, 0.5])
    }

    pub(crate) fn zero_points(&mut self, dtype: DType, shape: &[usize]) -> Result<Array> {
        self.drawn(dtype, shape, &[5.0, 7.0, 8.0, 10.0])
    }

    /// Distinct values of both signs and many magnitudes, which few formats hold exactly.
    pub(crate) fn reals(&mut self, dtype: DType, shape: &[usize]) -> Result<Array> {
        self.filled(dtype, shape, |random, count| {
            let real = |_| 4.0 * (2.0 * random.f32() - 1.0).powi(3);
            encode(dtype, &Vec::from_iter((0..count).map(real)))
        })
    }

    /// Integers times powers of two, as a `[rows, cols]` matrix for each entry of the `batch`.
    pub(crate) fn quantized(
        &mut self,
        format: Format,
        batch: &[usize],
        [rows, cols]: [usize; 2],
    ) -> Result<Quantized> {
        let values =
            self.integers(format.element(), &[batch, &format.value_shape(rows, cols)].concat())?;
        let blocks = [batch, &format.scale_shape(rows, cols)].concat();
        let scales = self.powers_of_two(format.scale(), &blocks)?;
        let zero_points = format.has_zero_points().then(|| self.zero_points(DType::U8, &blocks));
        Ok(Quantized { values, scales, zero_points: zero_points.transpose()? })
    }
}

/// The bytes of `count` numbers, each one of the `choices`.
pub(crate) fn draw(random: &mut Rng, dtype: DType, count: usize, choices: &[f32]) -> Vec<u8> {
    encode(dtype, &Vec::from_iter((0..count).map(|_| choices[random.usize(..choices.len())])))
}

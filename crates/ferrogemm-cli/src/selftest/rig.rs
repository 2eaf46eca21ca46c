//! Seeded tensors on one device. Every device gets the same numbers.

use fastrand::Rng;
use ferrogemm::{
    Buffer, E4M3, E8M0, Element, Operand, Result, Stream, Tensor, TensorMut, bf16, f16,
};

/// An element that can hold a small integer or power of two.
pub trait Small: Element {
    fn of(value: f32) -> Self;
    fn value(self) -> f32;
}

macro_rules! small {
    ($($type:ty: $of:expr, $value:expr;)*) => {$(
        impl Small for $type {
            fn of(value: f32) -> Self {
                $of(value)
            }

            fn value(self) -> f32 {
                $value(self)
            }
        }
    )*};
}

small! {
    E4M3: E4M3::from_f32, E4M3::to_f32;
    E8M0: |value: f32| E8M0::from_bits((value.to_bits() >> 23) as u8), E8M0::to_f32;
    bf16: bf16::from_f32, bf16::to_f32;
    f16: f16::from_f32, f16::to_f32;
    f32: f32::from, f32::from;
    i32: |value| value as i32, |value| value as f32;
    u8: |value| value as u8, f32::from;
}

pub struct Array<T: Element> {
    buffer: Buffer<T>,
    shape: Vec<usize>,
}

impl<T: Element> Array<T> {
    pub fn view(&self) -> Tensor<'_> {
        self.buffer.tensor(&self.shape).expect("the buffer was made for this shape")
    }

    pub fn view_mut(&mut self) -> TensorMut<'_> {
        self.buffer.tensor_mut(&self.shape).expect("the buffer was made for this shape")
    }
}

/// E4M3 values with a scale for each 128 along the last axis.
pub struct Fp8(Array<E4M3>, Array<f32>);

impl Fp8 {
    pub fn operand(&self) -> Operand<'_> {
        Operand::scaled(self.0.view(), self.1.view())
    }
}

pub struct Rig {
    pub stream: Stream,
    random: Rng,
    /// Everything that [`Rig::keep`] has read.
    pub results: Vec<f32>,
}

impl Rig {
    pub fn new(stream: &Stream) -> Self {
        Self { stream: stream.clone(), random: Rng::with_seed(1), results: Vec::new() }
    }

    /// With so few, even a small product gets large tiles, and several for each block.
    pub fn use_few_multiprocessors(&mut self) {
        let mut settings = self.stream.settings();
        settings.sm_limit = Some(2);
        self.stream = self.stream.clone().with_settings(settings);
    }

    pub fn listed<T: Element>(&self, shape: &[usize], values: &[T]) -> Result<Array<T>> {
        Ok(Array { buffer: self.stream.upload(values)?, shape: shape.to_vec() })
    }

    pub fn indices(&self, values: &[i32]) -> Result<Array<i32>> {
        self.listed(&[values.len()], values)
    }

    pub fn draw<T: Small>(&mut self, count: usize, choices: &[f32]) -> Vec<T> {
        let choices: Vec<T> = choices.iter().map(|&choice| T::of(choice)).collect();
        (0..count).map(|_| choices[self.random.usize(..choices.len())]).collect()
    }

    pub fn drawn<T: Small>(&mut self, shape: &[usize], choices: &[f32]) -> Result<Array<T>> {
        let values = self.draw(shape.iter().product(), choices);
        self.listed(shape, &values)
    }

    /// Their sums are exact in any order. Outputs start as such too, so that a missing write shows.
    pub fn integers<T: Small>(&mut self, shape: &[usize]) -> Result<Array<T>> {
        self.drawn(shape, &[-3.0, -2.0, -1.0, 0.0, 1.0, 2.0, 3.0])
    }

    pub fn powers_of_two<T: Small>(&mut self, shape: &[usize]) -> Result<Array<T>> {
        self.drawn(shape, &[0.125, 0.25, 0.5])
    }

    /// Distinct values of both signs and many magnitudes, which few formats hold exactly.
    pub fn reals<T: Small>(&mut self, shape: &[usize]) -> Result<Array<T>> {
        let real = |_| T::of(4.0 * (2.0 * self.random.f32() - 1.0).powi(3));
        let values: Vec<_> = (0..shape.iter().product()).map(real).collect();
        self.listed(shape, &values)
    }

    pub fn fp8(&mut self, shape: &[usize], rows_per_scale: usize) -> Result<Fp8> {
        let mut scales = shape.to_vec();
        for (len, block) in scales.iter_mut().rev().zip([128, rows_per_scale]) {
            *len = len.div_ceil(block);
        }
        Ok(Fp8(self.integers(shape)?, self.powers_of_two(&scales)?))
    }

    /// Waits for the stream, and adds an output to the results.
    pub fn keep<T: Small>(&mut self, output: &Array<T>) -> Result<()> {
        self.results.extend(self.stream.download(&output.buffer)?.into_iter().map(T::value));
        Ok(())
    }
}

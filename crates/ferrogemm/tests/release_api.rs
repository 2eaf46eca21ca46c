//! The public interface of release 0.1.0. The compiler does most of the checking: if this file
//! stops compiling, so does somebody's program. Add to it, but change nothing.

#![expect(dead_code, reason = "most functions here only have to compile")]

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::panic::{RefUnwindSafe, UnwindSafe};

use ferrogemm::{
    Attention, Block, Buffer, Causal, DType, Dequantize, Device, DeviceSpec, E4M3, E5M2, E8M0,
    Einsum, Element, Error, GappedGemm, Gemm, Gpu, GroupedGemm, IndexerKeys, IndexerLogits,
    IndexerTopK, KGroupedGemm, KGroups, Linear, Moe, Operand, PrenormGemm, Quantize, Result, Route,
    RowGroups, ScaleRule, Settings, Stream, Tensor, TensorMut, TensorScale, bf16, f16,
};

/// Each expression must have the type beside it.
macro_rules! typed {
    ($($item:expr => $type:ty;)*) => { $(let _: $type = $item;)* };
}

/// Each type must meet the bounds in brackets.
macro_rules! implement {
    ($($($type:ty),+ => [$($bounds:tt)+];)*) => {$({
        fn check<T: $($bounds)+>() {}
        $(check::<$type>();)+
    })*};
}

type Run<Op> = fn(&Op, &Stream, TensorMut<'_>) -> Result<()>;
type RunIntoTwo<Op> = fn(&Op, &Stream, TensorMut<'_>, TensorMut<'_>) -> Result<()>;
type Setter<Op, Value> = fn(Op, Value) -> Op;
type Strided<View> = fn(View, usize, &[usize], &[usize]) -> Result<View>;
type FromRawParts<View> = unsafe fn(u64, DType, Device, &[usize], &[usize]) -> Result<View>;

fn devices_and_memory<T: Element>() {
    typed! {
        Gpu::count => fn() -> u32;
        Gpu::open => fn(u32) -> Result<Gpu>;
        Gpu::spec => fn(&Gpu) -> &DeviceSpec;
        Gpu::device => fn(&Gpu) -> Device;
        Gpu::default_stream => fn(&Gpu) -> Stream;
        Gpu::new_stream => fn(&Gpu) -> Result<Stream>;

        Stream::cpu => fn() -> Stream;
        Stream::from_raw => unsafe fn(&Gpu, usize) -> Stream;
        Stream::with_settings => Setter<Stream, Settings>;
        Stream::settings => fn(&Stream) -> Settings;
        Stream::device => fn(&Stream) -> Device;
        Stream::synchronize => fn(&Stream) -> Result<()>;
        Stream::upload::<T> => fn(&Stream, &[T]) -> Result<Buffer<T>>;
        Stream::zeros::<T> => fn(&Stream, usize) -> Result<Buffer<T>>;
        Stream::download::<T> => fn(&Stream, &Buffer<T>) -> Result<Vec<T>>;

        Buffer::len => fn(&Buffer<T>) -> usize;
        Buffer::is_empty => fn(&Buffer<T>) -> bool;
        Buffer::device => fn(&Buffer<T>) -> Device;
        Buffer::tensor => for<'b> fn(&'b Buffer<T>, &[usize]) -> Result<Tensor<'b>>;
        Buffer::tensor_mut => for<'b> fn(&'b mut Buffer<T>, &[usize]) -> Result<TensorMut<'b>>;
    }
    implement! {
        T => [Copy + Default + Send + Sync + 'static];
        Buffer<T> => [Debug + Send + Sync];
    }
}

fn views<'a, T: Element>(_: &'a ()) {
    typed! {
        Tensor::from_slice::<T> => fn(&'a [T], &[usize]) -> Result<Tensor<'a>>;
        Tensor::from_raw_parts => FromRawParts<Tensor<'a>>;
        Tensor::as_strided => Strided<Tensor<'a>>;
        Tensor::t => fn(Tensor<'a>) -> Tensor<'a>;
        Tensor::shape => for<'b> fn(&'b Tensor<'a>) -> &'b [usize];
        Tensor::strides => for<'b> fn(&'b Tensor<'a>) -> &'b [usize];
        Tensor::dtype => fn(&Tensor<'a>) -> DType;
        Tensor::device => fn(&Tensor<'a>) -> Device;

        TensorMut::from_slice::<T> => fn(&'a mut [T], &[usize]) -> Result<TensorMut<'a>>;
        TensorMut::from_raw_parts => FromRawParts<TensorMut<'a>>;
        TensorMut::as_strided => Strided<TensorMut<'a>>;
        TensorMut::t => fn(TensorMut<'a>) -> TensorMut<'a>;
        TensorMut::reborrow => for<'b> fn(&'b mut TensorMut<'a>) -> TensorMut<'b>;
        TensorMut::as_tensor => for<'b> fn(&'b TensorMut<'a>) -> Tensor<'b>;

        Operand::from => fn(Tensor<'a>) -> Operand<'a>;
        Operand::scaled => fn(Tensor<'a>, Tensor<'a>) -> Operand<'a>;
        Operand::scale_block => Setter<Operand<'a>, usize>;
        Operand::tensor_scale => Setter<Operand<'a>, Tensor<'a>>;
        Operand::t => fn(Operand<'a>) -> Operand<'a>;
    }
}

fn products<'a, A: Into<Operand<'a>>, B: Into<Operand<'a>>>() {
    typed! {
        Gemm::new => fn(A, B) -> Gemm<'a>;
        Gemm::alpha => Setter<Gemm<'a>, f32>;
        Gemm::c => Setter<Gemm<'a>, Tensor<'a>>;
        Gemm::accumulate => fn(Gemm<'a>) -> Gemm<'a>;
        Gemm::bias => Setter<Gemm<'a>, Tensor<'a>>;
        Gemm::run => Run<Gemm<'a>>;

        Linear::new => fn(Tensor<'a>, B) -> Linear<'a>;
        Linear::bias => Setter<Linear<'a>, Tensor<'a>>;
        Linear::run => Run<Linear<'a>>;

        GroupedGemm::new => fn(A, B, RowGroups<'a>) -> GroupedGemm<'a>;
        GroupedGemm::expected_rows => Setter<GroupedGemm<'a>, usize>;
        GroupedGemm::zero_padding => Setter<GroupedGemm<'a>, usize>;
        GroupedGemm::run => Run<GroupedGemm<'a>>;

        KGroupedGemm::new => fn(A, B, KGroups<'a>) -> KGroupedGemm<'a>;
        KGroupedGemm::c => Setter<KGroupedGemm<'a>, Tensor<'a>>;
        KGroupedGemm::accumulate => fn(KGroupedGemm<'a>) -> KGroupedGemm<'a>;
        KGroupedGemm::run => Run<KGroupedGemm<'a>>;

        Einsum::new => fn(&str, A, B) -> Result<Einsum<'a>>;
        Einsum::c => Setter<Einsum<'a>, Tensor<'a>>;
        Einsum::accumulate => fn(Einsum<'a>) -> Einsum<'a>;
        Einsum::output_shape => for<'b> fn(&'b Einsum<'a>) -> &'b [usize];
        Einsum::run => Run<Einsum<'a>>;

        GappedGemm::new => fn(A, B, [usize; 3]) -> GappedGemm<'a>;
        GappedGemm::run => Run<GappedGemm<'a>>;

        PrenormGemm::new => fn(Tensor<'a>, Tensor<'a>) -> PrenormGemm<'a>;
        PrenormGemm::num_splits => Setter<PrenormGemm<'a>, usize>;
        PrenormGemm::run => RunIntoTwo<PrenormGemm<'a>>;
    }
}

fn casts<'a>(_: &'a ()) {
    typed! {
        Quantize::new => fn(Tensor<'a>, Block) -> Quantize<'a>;
        Quantize::power_of_two_scales => Setter<Quantize<'a>, bool>;
        Quantize::scale_rule => Setter<Quantize<'a>, ScaleRule>;
        Quantize::tensor_scale => Setter<Quantize<'a>, Tensor<'a>>;
        Quantize::run => RunIntoTwo<Quantize<'a>>;

        Dequantize::new => fn(Operand<'a>) -> Dequantize<'a>;
        Dequantize::shape => fn(&Dequantize<'a>) -> Vec<usize>;
        Dequantize::run => Run<Dequantize<'a>>;

        TensorScale::new => fn(Tensor<'a>) -> TensorScale<'a>;
        TensorScale::run => Run<TensorScale<'a>>;
    }
}

fn layers<'a, A: Into<Operand<'a>>>() {
    typed! {
        Moe::new => fn(A, Tensor<'a>, Tensor<'a>, Operand<'a>, Operand<'a>) -> Moe<'a>;
        Moe::first_expert => Setter<Moe<'a>, usize>;
        Moe::total_experts => Setter<Moe<'a>, usize>;
        Moe::up_first => Setter<Moe<'a>, bool>;
        Moe::clamp => Setter<Moe<'a>, f32>;
        Moe::run => Run<Moe<'a>>;

        Route::softmax => fn(Tensor<'a>) -> Route<'a>;
        Route::sigmoid => fn(Tensor<'a>) -> Route<'a>;
        Route::bias => Setter<Route<'a>, Tensor<'a>>;
        Route::groups => fn(Route<'a>, usize, usize) -> Route<'a>;
        Route::renormalize => Setter<Route<'a>, bool>;
        Route::scale => Setter<Route<'a>, f32>;
        Route::run => RunIntoTwo<Route<'a>>;

        Attention::new => fn(Tensor<'a>, Tensor<'a>, Tensor<'a>) -> Attention<'a>;
        Attention::scale => Setter<Attention<'a>, f32>;
        Attention::causal => Setter<Attention<'a>, Causal>;
        Attention::ragged => fn(Attention<'a>, Tensor<'a>, Tensor<'a>) -> Attention<'a>;
        Attention::lse_base2 => Setter<Attention<'a>, bool>;
        Attention::run => Run<Attention<'a>>;
        Attention::run_with_lse => RunIntoTwo<Attention<'a>>;

        IndexerKeys::ranged => fn(Tensor<'a>, Tensor<'a>, Tensor<'a>, Tensor<'a>) -> IndexerKeys<'a>;
        IndexerKeys::paged => fn(Tensor<'a>, Tensor<'a>, Tensor<'a>) -> IndexerKeys<'a>;
        IndexerKeys::sequence_ids => Setter<IndexerKeys<'a>, Tensor<'a>>;

        IndexerLogits::new => fn(A, Tensor<'a>, IndexerKeys<'a>) -> IndexerLogits<'a>;
        IndexerLogits::relative => Setter<IndexerLogits<'a>, bool>;
        IndexerLogits::fill => Setter<IndexerLogits<'a>, bool>;
        IndexerLogits::run => Run<IndexerLogits<'a>>;

        IndexerTopK::new => fn(A, Tensor<'a>, IndexerKeys<'a>) -> IndexerTopK<'a>;
        IndexerTopK::physical => Setter<IndexerTopK<'a>, bool>;
        IndexerTopK::scratch_bytes => Setter<IndexerTopK<'a>, usize>;
        IndexerTopK::run => Run<IndexerTopK<'a>>;
    }
}

fn numbers() {
    typed! {
        DType::size => fn(DType) -> usize;
        DType::name => fn(DType) -> &'static str;
        Block::scale_shape => fn(Block, usize, usize) -> [usize; 2];
        [E4M3::from_bits(0u8), E4M3::from_f32(0f32), E4M3::MAX, E4M3::NAN] => [E4M3; 4];
        [E5M2::from_bits(0u8), E5M2::from_f32(0f32)] => [E5M2; 2];
        E8M0::from_bits => fn(u8) -> E8M0;
        (E4M3::to_bits, E4M3::to_f32, f32::from) => OneByteFloat<E4M3>;
        (E5M2::to_bits, E5M2::to_f32, f32::from) => OneByteFloat<E5M2>;
        (E8M0::to_bits, E8M0::to_f32, f32::from) => OneByteFloat<E8M0>;
        (half::bf16::ONE, half::f16::ONE) => (bf16, f16);
    }
    type OneByteFloat<T> = (fn(T) -> u8, fn(T) -> f32, fn(T) -> f32);
}

fn fields(spec: DeviceSpec, settings: Settings) {
    typed! {
        spec.name => String;
        spec.capability => (u32, u32);
        [spec.sm_count, spec.shared_bytes_per_block, spec.l2_bytes, spec.memory_gb_per_s] => [u32; 4];
        settings.sm_limit => Option<u32>;
        [settings.dependent_launch, settings.batch_invariant] => [bool; 2];
        [settings.compile_only, settings.portable] => [bool; 2];
    }
}

fn variants<'a>(tensor: Tensor<'a>, size: usize, name: &'static str, text: fn() -> String) {
    typed! {
        [Device::Cpu, Device::Cuda(0u32)] => [Device; 2];
        [Causal::TopLeft, Causal::BottomRight] => [Causal; 2];
        [ScaleRule::Floor, ScaleRule::Ceil] => [ScaleRule; 2];
        [Block::PerToken, Block::PerChannel, Block::PerBlock, Block::PerRow] => [Block; 4];
        [Block::Mx, Block::Nv] => [Block; 2];

        RowGroups::Labels(tensor) => RowGroups<'a>;
        RowGroups::Offsets(tensor) => RowGroups<'a>;
        RowGroups::Ends { ends: tensor, alignment: size } => RowGroups<'a>;
        RowGroups::Counts(tensor) => RowGroups<'a>;

        KGroups::Sizes { sizes: tensor, alignment: size } => KGroups<'a>;
        KGroups::Offsets(tensor) => KGroups<'a>;
        KGroups::Ends { ends: tensor, alignment: size } => KGroups<'a>;

        Error::InvalidArgument { argument: name, expected: text(), found: text() } => Error;
        Error::Unsupported(text()) => Error;
        Error::Unavailable(text()) => Error;
        Error::OutOfMemory { bytes: size } => Error;
        Error::Compile { kernel: text(), log: text() } => Error;
        Error::Driver { call: name, code: 0i32, message: text() } => Error;
        Result::<u8>::Ok(0) => std::result::Result<u8, Error>;
    }
}

fn traits() {
    trait Shared: Debug + Send + Sync + Unpin {}
    impl<T: Debug + Send + Sync + Unpin> Shared for T {}
    trait Plain: Shared + Clone + UnwindSafe + RefUnwindSafe {}
    impl<T: Shared + Clone + UnwindSafe + RefUnwindSafe> Plain for T {}

    implement! {
        Gpu, Stream => [Shared + Clone + 'static];
        TensorMut => [Shared + RefUnwindSafe];
        DeviceSpec => [Plain + Eq];
        Error => [Plain + std::error::Error + 'static];
        Block, Causal, DType, Device, ScaleRule, Settings => [Plain + Copy + Eq + Hash];
        DType, Device => [Display];
        ScaleRule, Settings => [Default];
        E4M3, E5M2, E8M0 => [Plain + PartialEq + Element];
        Tensor, Operand, RowGroups, KGroups, IndexerKeys => [Plain + Copy];
        Gemm, Linear, GroupedGemm, KGroupedGemm, Einsum, GappedGemm, PrenormGemm => [Plain + Copy];
        Quantize, Dequantize, TensorScale => [Plain + Copy];
        Moe, Route, Attention, IndexerLogits, IndexerTopK => [Plain + Copy];
    }
}

#[cfg(feature = "cudarc")]
fn with_cudarc<'a, T: Element, Data>(_: &'a Data)
where
    Data: cudarc::driver::DevicePtr<T> + cudarc::driver::DevicePtrMut<T>,
{
    use cudarc::driver::{CudaStream, DeviceRepr, SyncOnDrop, ValidAsZeroBits};

    type Borrow<'a, Data, View> =
        unsafe fn(Data, &[usize], &'a CudaStream) -> Result<(View, SyncOnDrop<'a>)>;
    typed! {
        Stream::from_cudarc => fn(&std::sync::Arc<CudaStream>) -> Result<Stream>;
        Tensor::from_cudarc::<T> => Borrow<'a, &'a Data, Tensor<'a>>;
        TensorMut::from_cudarc::<T> => Borrow<'a, &'a mut Data, TensorMut<'a>>;
    }
    implement! { E4M3 => [DeviceRepr + ValidAsZeroBits]; }
}

#[test]
fn const_functions_stay_const_and_give_the_same_values() {
    assert_eq!(const { (DType::BF16.size(), DType::BF16.name()) }, (2, "bf16"));
    assert_eq!(const { Block::PerBlock.scale_shape(129, 384) }, [2, 3]);
    assert_eq!(const { (E4M3::MAX.to_bits(), E4M3::NAN.to_bits()) }, (0x7e, 0x7f));
    assert_eq!(const { E4M3::from_bits(E4M3::from_f32(1.5).to_bits()).to_f32() }, 1.5);
    assert_eq!(const { E5M2::from_bits(E5M2::from_f32(1.5).to_bits()).to_f32() }, 1.5);
    assert_eq!(
        const { (E8M0::from_bits(128).to_bits(), E8M0::from_bits(128).to_f32()) },
        (128, 2.0)
    );
}

#[test]
fn elements_keep_their_types_and_sizes() {
    fn check<T: Element>(dtype: DType, size: usize) {
        assert_eq!((T::DTYPE, dtype.size(), size_of::<T>()), (dtype, size, size));
    }
    check::<E4M3>(DType::E4M3, 1);
    check::<E5M2>(DType::E5M2, 1);
    check::<E8M0>(DType::E8M0, 1);
    check::<bf16>(DType::BF16, 2);
    check::<f16>(DType::F16, 2);
    check::<f32>(DType::F32, 4);
    check::<u8>(DType::U8, 1);
    check::<i32>(DType::I32, 4);
    check::<i64>(DType::I64, 8);
}

#[test]
fn defaults_stay() {
    let Settings { sm_limit, dependent_launch, batch_invariant, compile_only, portable, .. } =
        Settings::default();
    assert_eq!(sm_limit, None);
    assert_eq!(
        [dependent_launch, batch_invariant, compile_only, portable],
        [true, false, false, false]
    );
    assert_eq!(ScaleRule::default(), ScaleRule::Floor);
}

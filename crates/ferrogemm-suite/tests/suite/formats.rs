//! Stated formats: they mean what inference finds, settle what it cannot, and refuse what misfits.

use ferrogemm::DType::{self, BF16, E2M1x2, E4M3, E5M2, E8M0, F32, I32, U8};
use ferrogemm::internals::{Array, Operation, encode};
use ferrogemm::{
    Block, Dequantize, Einsum, Error, Format, Gemm, KGroupedGemm, KGroups, Linear, Operand,
    Quantize, Stream, TensorScale,
};
use ferrogemm_suite::{Kind, Rng, Target, Test, tests};

use crate::faults::{assert_blames, assert_lacks_kernel};

pub fn tests() -> Vec<Test> {
    tests![
        Kind::ALL => raw_bytes_take_the_stated_format, finding_the_tensor_scale_equals_two_calls,
            transposed_pairs_run_down;
        &[Kind::Cpu] => inference_finds_a_format_that_means_the_same, misfits_are_refused,
            a_format_settles_what_shapes_cannot;
    ]
}

fn array(stream: &Stream, dtype: DType, shape: &[usize], choices: &[f32]) -> Array {
    let rng = &mut Rng::with_seed(shape.iter().sum::<usize>() as u64);
    let count = shape.iter().product::<usize>() * dtype.values_per_element();
    let numbers: Vec<_> = (0..count).map(|_| choices[rng.usize(..choices.len())]).collect();
    Array::upload(stream, dtype, shape, &encode(dtype, &numbers)).unwrap()
}

/// Values and scales, typed as the format says and as raw bytes.
struct Stored {
    format: Format,
    typed: [Array; 2],
    raw: [Array; 2],
}

impl Stored {
    fn new(stream: &Stream, format: Format, [rows, cols]: [usize; 2]) -> Self {
        let shapes = [format.value_shape(rows, cols), format.scale_shape(rows, cols)];
        let typed = [
            array(stream, format.element(), &shapes[0], &[-3.0, -1.0, 0.0, 2.0]),
            array(stream, format.scale(), &shapes[1], &[0.25, 0.5, 2.0]),
        ];
        let raw = [0, 1].map(|part| {
            let dtype = typed[part].view().dtype();
            let bytes = encode(dtype, &typed[part].download(stream).unwrap());
            Array::upload(stream, if dtype.size() == 1 { U8 } else { dtype }, &shapes[part], &bytes)
                .unwrap()
        });
        Self { format, typed, raw }
    }

    fn inferred(&self) -> Operand<'_> {
        Operand::scaled(self.typed[0].view(), self.typed[1].view())
    }

    fn stated(&self) -> Operand<'_> {
        Operand::scaled(self.raw[0].view(), self.raw[1].view()).with_format(self.format)
    }
}

/// Runs into new outputs that start as fours, and reads them.
fn results<const N: usize>(
    stream: &Stream,
    operation: &impl Operation<N>,
) -> ferrogemm::Result<[Vec<f32>; N]> {
    let mut outputs =
        operation.outputs()?.map(|output| array(stream, output.dtype, &output.shape, &[4.0]));
    let outcome = operation.dispatch(stream, outputs.each_mut().map(Array::view_mut));
    let numbers = outputs.map(|output| output.download(stream).unwrap());
    assert!(outcome.is_ok() || numbers.iter().flatten().all(|&number| number == 4.0));
    outcome.map(|()| numbers)
}

fn raw_bytes_take_the_stated_format(target: &Target) {
    let (stream, [m, n, k]) = (&target.stream, [5, 136, 256]);
    let x = array(stream, BF16, &[m, k], &[-2.0, 1.0, 3.0]);
    for format in [Format::FP8_BLOCK, Format::FP8_ROW, Format::MXFP8, Format::MXFP4, Format::NVFP4]
    {
        let weight = Stored::new(stream, format, [n, k]);
        let [inferred, stated] = [weight.inferred(), weight.stated()].map(|weight| {
            [
                results(stream, &Dequantize::new(weight)),
                results(stream, &Gemm::new(x.view(), weight.t())),
                results(stream, &Linear::new(x.view(), weight)),
                results(stream, &Einsum::new("mk,kn->mn", x.view(), weight.t()).unwrap()),
            ]
            .map(Result::unwrap)
        });
        assert!(inferred == stated && stated[1] == stated[3], "{format}");
        assert!(stated[1][0].iter().any(|&number| number != 4.0));
    }
}

fn finding_the_tensor_scale_equals_two_calls(target: &Target) {
    let stream = &target.stream;
    let x = array(stream, F32, &[2, 5, 48], &[-900.0, 0.01, 3.3, 41.0]);
    let [values, scales, found] = results(stream, &Quantize::to(x.view(), Format::NVFP4)).unwrap();
    assert_eq!(found, results(stream, &TensorScale::new(x.view())).unwrap()[0]);
    let found = Array::upload(stream, F32, &[2], &encode(F32, &found)).unwrap();
    let given = Quantize::new(x.view(), Block::Nv).tensor_scale(found.view());
    assert_eq!([values, scales], results(stream, &given).unwrap());
    assert_blames(results::<3>(stream, &given).map(drop), "tensor_scale");
    assert_blames(
        results::<3>(stream, &Quantize::to(x.view(), Format::MXFP4)).map(drop),
        "tensor_scale",
    );
}

fn inference_finds_a_format_that_means_the_same(target: &Target) {
    let (stream, rng) = (&target.stream, &mut Rng::with_seed(3));
    for &(_, format) in Format::NAMED {
        let stored = Stored::new(stream, format, [260, 384]);
        assert_eq!(stored.inferred().format().unwrap(), Some(format));
        if format != Format::FP8_ROW {
            assert_eq!(stored.inferred().t().format().unwrap(), Some(format.t()));
        }
    }
    let (sides, mut checked) = ([1, 16, 32, 128, Format::WHOLE], 0);
    while checked < 300 {
        let types = [[E4M3, E5M2, E2M1x2][rng.usize(..3)], [F32, E8M0, E4M3][rng.usize(..3)]];
        let block = [sides[rng.usize(..5)], sides[rng.usize(1..5)]];
        let Ok(format) = Format::new(types[0], types[1], block) else { continue };
        let shape = [[1, 7, 33, 200][rng.usize(..4)], [2, 30, 100, 300][rng.usize(..4)]];
        let (stored, x) =
            (Stored::new(stream, format, shape), array(stream, BF16, &[3, shape[1]], &[1.0, -2.0]));
        let product =
            |weight: Operand<'_>| results(stream, &Gemm::new(x.view(), weight.t())).unwrap();
        assert_eq!(product(stored.inferred()), product(stored.stated()), "{format} {shape:?}");
        let found = stored.inferred().format().unwrap().unwrap();
        let restored = |weight| results(stream, &Dequantize::new(weight)).unwrap();
        assert_eq!(
            restored(stored.inferred()),
            restored(stored.inferred().with_format(found)),
            "{format} {shape:?}"
        );
        checked += 1;
    }
    assert_eq!(Operand::from(array(stream, BF16, &[2, 2], &[1.0]).view()).format().unwrap(), None);
}

fn misfits_are_refused(target: &Target) {
    let stream = &target.stream;
    let (x, weight) =
        (array(stream, BF16, &[3, 256], &[1.0]), Stored::new(stream, Format::MXFP8, [256, 256]));
    let by_blocks = Format::new(E4M3, E8M0, [1, 128]).unwrap();
    let wrong = [
        (weight.inferred().with_format(Format::MXFP8_E5M2).t(), "b"),
        (weight.inferred().with_format(Format::FP8_TOKEN).t(), "b's scales"),
        (weight.inferred().with_format(by_blocks).t(), "b's scales"),
        (weight.stated().scale_block(128).t(), "b"),
        (Operand::from(weight.typed[0].view()).with_format(Format::MXFP8).t(), "b's scales"),
    ];
    for (b, blamed) in wrong {
        assert_blames(results(stream, &Gemm::new(x.view(), b)).map(drop), blamed);
    }
    // Stated after transposing, its blocks would run along N.
    let along_n = weight.inferred().t().with_format(Format::MXFP8);
    assert_lacks_kernel(results(stream, &Gemm::new(x.view(), along_n)).map(drop), "b");
    let plain = Operand::from(x.view()).with_format(Format::MXFP8);
    assert_blames(results(stream, &Gemm::new(plain, weight.inferred().t())).map(drop), "a");
    assert!(matches!(
        results::<2>(stream, &Quantize::to(x.view(), by_blocks)),
        Err(Error::Unsupported(_))
    ));
}

fn a_format_settles_what_shapes_cannot(target: &Target) {
    let stream = &target.stream;
    let pair = Stored::new(stream, Format::MXFP4, [1, 2]);
    assert_eq!(Dequantize::new(pair.stated().t()).shape(), [2, 1]);
    assert_eq!(
        results(stream, &Dequantize::new(pair.stated().t())).unwrap(),
        results(stream, &Dequantize::new(pair.stated())).unwrap()
    );

    // One word holds the scales 1, 2, 4 and 8, of which blocks of 128 would use only the first.
    let ones = array(stream, E4M3, &[1, 128], &[1.0]);
    let word = Array::upload(stream, I32, &[1, 1], &[127, 128, 129, 130]).unwrap();
    let packed = Operand::scaled(ones.view(), word.view());
    assert_blames(results(stream, &Gemm::new(packed, packed.t())).map(drop), "a's scales");
    let offsets = Array::upload(stream, I32, &[2], &encode(I32, &[0.0, 128.0])).unwrap();
    for (format, sum) in
        [(Format::MXFP8, 32.0 * 85.0), (Format::new(E4M3, E8M0, [1, 128]).unwrap(), 128.0)]
    {
        let stated = packed.with_format(format);
        assert_eq!(results(stream, &Gemm::new(stated, stated.t())).unwrap(), [[sum]]);
        let grouped = KGroupedGemm::new(stated, stated.t(), KGroups::Offsets(offsets.view()));
        assert_eq!(results(stream, &grouped).unwrap(), [[sum]]);
    }
}

/// Shapes that would fit pairs along either axis.
fn transposed_pairs_run_down(target: &Target) {
    let stream = &target.stream;
    let shapes: [([usize; 2], &[usize]); 6] = [
        ([200, 1], &[7, 1]),
        ([1, 1], &[1, 1]),
        ([3, 0], &[3, 0]),
        ([0, 1], &[0, 1]),
        ([3, 5], &[]),
        ([4, 4], &[1, 1]),
    ];
    for (shape @ [rows, bytes], scales) in shapes {
        let values = array(stream, E2M1x2, &shape, &[0.5, -1.0, 2.0, 3.0, 6.0]);
        let scales = array(stream, E8M0, scales, &[1.0]);
        let operand = Operand::scaled(values.view(), scales.view());
        assert_eq!(Dequantize::new(operand.t()).shape(), [2 * bytes, rows]);
        assert_eq!(Dequantize::new(operand.t().t()).shape(), [rows, 2 * bytes]);
        let mut out = array(stream, F32, &[rows, 2 * bytes], &[f32::NAN]);
        Dequantize::new(operand.t()).run(stream, out.view_mut().t()).unwrap();
        assert_eq!(out.download(stream).unwrap(), values.download(stream).unwrap());
    }
}

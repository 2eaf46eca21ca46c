//! Takes one solution through its workloads, in a process that is replaced after any mishap.

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::Arguments;
use super::judge::Judge;
use super::worker::{Stop, Worker};
use crate::Result;
use crate::blob;
use crate::findings::printable;
use crate::schema::{
    Correctness, Definition, Environment, Input, Performance, Solution, Status, Tensor, Workload,
};

/// Importing torch from a cold disk can take minutes, which is not the solution's doing.
const START_LIMIT: Duration = Duration::from_secs(600);

/// Starts workers. The one that described the machine serves the first solution.
pub struct Launcher<'a> {
    python: &'a Path,
    device: String,
    spare: Option<Worker>,
    pub environment: Environment,
    /// Why Triton solutions cannot run here.
    pub no_triton: Option<String>,
}

impl<'a> Launcher<'a> {
    pub fn new(python: &'a Path, device: &str) -> Result<Self> {
        let (worker, machine) = start(python, device)?;
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let libs = machine["libs"].as_object().into_iter().flatten();
        let libs = libs.map(|(name, version)| (name.clone(), text(version))).collect();
        Ok(Self {
            python,
            device: text(&machine["device"]),
            spare: Some(worker),
            environment: Environment { hardware: text(&machine["hardware"]), libs },
            no_triton: machine["no_triton"].as_str().map(String::from),
        })
    }

    fn worker(&mut self) -> Result<Worker> {
        self.spare.take().map_or_else(|| Ok(start(self.python, &self.device)?.0), Ok)
    }
}

fn start(python: &Path, device: &str) -> Result<(Worker, Value)> {
    let mut worker =
        Worker::start(python).map_err(|error| format!("cannot start {python:?}: {error}"))?;
    let reason = match worker.call("open", json!({"device": device}), START_LIMIT) {
        Ok(machine) => return Ok((worker, machine)),
        Err(Stop::TimedOut) => "it did not answer".into(),
        Err(Stop::Failed(reason)) => {
            worker.take_log().lines().next_back().map_or(reason, printable)
        }
    };
    let advice = "It needs torch, and --python names another";
    Err(format!("{python:?} cannot run solutions on the device {device}: {reason}. {advice}")
        .into())
}

#[derive(Clone)]
pub struct Outcome {
    pub status: Status,
    /// Why it did not pass.
    pub reason: String,
    pub log: String,
    pub correctness: Option<Correctness>,
    pub performance: Option<Performance>,
}

/// A workload can fail to be judged through no fault of the solution. That leaves no trace.
pub type Judged = std::result::Result<Outcome, String>;

/// Whose code a request runs.
#[derive(Clone, Copy, PartialEq)]
enum Party {
    Reference,
    Build,
    Solution,
}

pub struct Session<'a> {
    arguments: &'a Arguments,
    definition: &'a Definition,
    solution: &'a Solution,
    judge: Judge,
    worker: Option<Worker>,
    /// What has stopped the loading of the code, and so holds for every workload.
    unloadable: Option<Judged>,
}

impl<'a> Session<'a> {
    pub fn new(
        arguments: &'a Arguments,
        definition: &'a Definition,
        solution: &'a Solution,
    ) -> Self {
        let judge = Judge::new(definition, &arguments.tolerances);
        Self { arguments, definition, solution, judge, worker: None, unloadable: None }
    }

    /// Covers all that decides a result, but for the machine and the contents of stored inputs.
    pub fn fingerprint(&self, workload: &Workload) -> String {
        let (definition, solution) = (self.definition, self.solution.to_json());
        let tensors: Value = definition.tensors().map(|t| self.describe(workload, t)).collect();
        let code = [&solution["spec"], &solution["sources"], &json!(definition.reference.text)];
        let all = json!([code, tensors, workload.to_json(), self.judge.to_json()]);
        format!("1:{:.32}", blake3::hash(all.to_string().as_bytes()).to_hex())
    }

    pub fn evaluate(&mut self, launcher: &mut Launcher, workload: &Workload) -> Result<Judged> {
        let request = match self.request(workload) {
            Ok(request) => request,
            Err(reason) => return Ok(Err(reason)),
        };
        if let Some(judged) = &self.unloadable {
            return Ok(judged.clone());
        }
        let (mut worker, is_new) = match self.worker.take() {
            Some(worker) => (worker, false),
            None => (launcher.worker()?, true),
        };
        if is_new && let Err(stopped) = self.load(&mut worker) {
            return Ok(self.unloadable.insert(self.blame(stopped, &mut worker)).clone());
        }
        match self.measure(&mut worker, workload, &request) {
            Ok(outcome) => {
                let log = worker.take_log() + &outcome.reason;
                self.worker = Some(worker);
                Ok(Ok(Outcome { log, ..outcome }))
            }
            // The worker is dropped: an error may have left its CUDA context unusable.
            Err(stopped) => Ok(self.blame(stopped, &mut worker)),
        }
    }

    fn limit(&self) -> Duration {
        Duration::from_secs(self.arguments.timeout)
    }

    fn blame(&self, (party, stop): (Party, Stop), worker: &mut Worker) -> Judged {
        let (status, reason) = match stop {
            Stop::TimedOut => (Status::Timeout, format!("no result within {:?}", self.limit())),
            Stop::Failed(reason) if party == Party::Build => (Status::CompileError, reason),
            Stop::Failed(reason) => (Status::RuntimeError, reason),
        };
        if party == Party::Reference {
            return Err(format!("the reference failed: {reason}"));
        }
        let log = worker.take_log() + &reason;
        Ok(Outcome { status, reason, log, correctness: None, performance: None })
    }

    fn load(&self, worker: &mut Worker) -> std::result::Result<(), (Party, Stop)> {
        let (definition, spec) = (self.definition, &self.solution.spec);
        let write = |party, path: &Path, text: &str| {
            let path = worker.scratch().join(path);
            (path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&path, text)))
                .map_err(|error| (party, Stop::Failed(format!("cannot write {path:?}: {error}"))))
        };
        write(Party::Reference, Path::new("trace_reference.py"), &definition.reference.text)?;
        for source in &self.solution.sources {
            write(Party::Build, &Path::new("trace_solution").join(&source.path), &source.content)?;
        }
        let outputs = if spec.destination_passing_style { definition.outputs.len() } else { 0 };
        let entry = json!({
            "file": spec.entry_file,
            "function": spec.entry_function,
            "arguments": definition.inputs.len() + outputs,
            "takes_outputs": spec.destination_passing_style,
        });
        let steps =
            [(Party::Reference, "load_reference", json!({})), (Party::Build, "build", entry)];
        steps.into_iter().try_for_each(|(party, method, arguments)| {
            worker.call(method, arguments, self.limit()).map(drop).map_err(|stop| (party, stop))
        })
    }

    fn describe(&self, workload: &Workload, tensor: &Tensor) -> Value {
        let shape = tensor.shape.as_ref().map(|_| workload.shape(self.definition, tensor));
        json!({"name": tensor.name, "dtype": tensor.dtype.name, "shape": shape})
    }

    /// Tells the worker how to make a workload's tensors.
    fn request(&self, workload: &Workload) -> std::result::Result<Value, String> {
        let definition = self.definition;
        let mut inputs = Vec::new();
        for tensor in &definition.inputs {
            let mut input = self.describe(workload, tensor);
            match workload.input(&tensor.name) {
                Input::Random => {}
                Input::Scalar(value) => input["value"] = value.clone(),
                Input::Stored { path, key } => {
                    let file = self.arguments.folder.join(path);
                    let shape = workload.shape(definition, tensor);
                    let offset = blob::locate(&file, key, tensor.dtype, &shape)
                        .map_err(|error| format!("{path} {error}"))?;
                    // As bytes, since the folder's name need not be UTF-8.
                    input["file"] = file.as_os_str().as_encoded_bytes().into();
                    input["offset"] = offset.into();
                }
            }
            inputs.push(input);
        }
        let sizes = definition.axes.keys().map(|axis| (axis, workload.size(definition, axis)));
        Ok(json!({
            "inputs": inputs,
            "outputs": definition.outputs.iter().map(|t| self.describe(workload, t)).collect::<Value>(),
            "axes": sizes.collect::<Value>(),
            "constraints": definition.constraints.iter().map(|c| c.text.as_str()).collect::<Value>(),
            "judge": self.judge.to_json(),
        }))
    }

    fn measure(
        &self,
        worker: &mut Worker,
        workload: &Workload,
        request: &Value,
    ) -> std::result::Result<Outcome, (Party, Stop)> {
        // The reference and the solution each have the whole time limit.
        let mut spent = [Duration::ZERO; 2];
        let mut call = |party, method, arguments| {
            let (start, spent) =
                (Instant::now(), &mut spent[usize::from(party == Party::Solution)]);
            let result = worker.call(method, arguments, self.limit().saturating_sub(*spent));
            *spent += start.elapsed();
            result.map_err(|stop| (party, stop))
        };
        let mut worst =
            Correctness { max_absolute_error: 0.0, max_relative_error: 0.0, matched_ratio: None };
        for trial in 0..self.arguments.trials {
            // Every solution meets the same inputs.
            let hash = blake3::hash(format!("{trial} {}", workload.uuid).as_bytes());
            let seed =
                hash.as_bytes()[..4].iter().fold(0, |seed, &byte| seed << 8 | u32::from(byte));
            let arguments = json!({"workload": request, "seed": seed});
            let broken = call(Party::Reference, "prepare", arguments)?;
            for constraint in broken.as_array().into_iter().flatten().filter(|_| trial == 0) {
                let warning = format!("{}: warning: does not meet {constraint}", workload.place);
                let _ = writeln!(io::stderr(), "{}", printable(&warning));
            }
            let measured = call(Party::Solution, "check", json!({}))?;
            if let Err(objection) = self.judge.weigh(self.definition, &measured, &mut worst) {
                let (status, reason) = (objection.status, objection.reason);
                let correctness = (status == Status::IncorrectNumerical).then_some(worst);
                return Ok(Outcome::new(status, reason, correctness, None));
            }
        }
        let calls = json!({"calls": self.arguments.iterations});
        let latency_ms = median(&call(Party::Solution, "time_solution", calls.clone())?);
        let reference_latency_ms = median(&call(Party::Reference, "time_reference", calls)?);
        let speedup_factor = reference_latency_ms / latency_ms;
        let performance = Performance { latency_ms, reference_latency_ms, speedup_factor };
        Ok(Outcome::new(Status::Passed, String::new(), Some(worst), Some(performance)))
    }
}

impl Outcome {
    fn new(
        status: Status,
        reason: String,
        correctness: Option<Correctness>,
        performance: Option<Performance>,
    ) -> Self {
        Self { status, reason, log: String::new(), correctness, performance }
    }
}

/// In milliseconds, and at least a nanosecond so that ratios are finite.
fn median(times: &Value) -> f64 {
    let mut times: Vec<_> =
        times.as_array().into_iter().flatten().filter_map(Value::as_f64).collect();
    times.sort_by(f64::total_cmp);
    times.get(times.len() / 2).copied().unwrap_or(0.0).max(1e-6)
}

//! Runs the example on the first images of Debian's `dataset-fashion-mnist`. The `oarlock` command
//! must be on the `PATH`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use candle_core::{Device, safetensors};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;

const TRAIN: &str = env!("CARGO_BIN_EXE_train");
const DEBIAN_FOLDER: &str = "/usr/share/datasets/fashion-mnist";
const IMAGES: &str = "train-images-idx3-ubyte.gz";
const LABELS: &str = "train-labels-idx1-ubyte.gz";

#[test]
fn two_ranks_learn_what_one_process_does() {
    let data = sample("learning", 480);
    let (alone, together) = (data.join("alone"), data.join("together"));
    let mut launcher = Command::new("oarlock");
    launcher.args(["run", "-n", "2", "--", TRAIN]);
    let percents = [(Command::new(TRAIN), &alone), (launcher, &together)]
        .map(|(mut command, weights)| percent_right(command.arg(&data).arg(weights)));

    let (expected, first, second) =
        (weights(&alone, 0), weights(&together, 0), weights(&together, 1));
    assert!(first.iter().map(|it| it.to_bits()).eq(second.iter().map(|it| it.to_bits())));
    let differences = first.iter().zip(&expected).map(|(a, b)| (a - b).abs());
    let difference = differences.max_by(f32::total_cmp).unwrap();
    println!("accuracies {percents:?}; weights differ by at most {difference:e}");
    assert!(difference < 1e-5);
    // Guessing gets 10%.
    assert!(percents[0] > 50.0 && (percents[0] - percents[1]).abs() < 0.5);
}

#[test]
fn a_missing_or_damaged_file_is_named_with_the_cure() {
    let data = sample("damage", 2);
    let assert_refused = |culprit: &str| {
        let output = Command::new(TRAIN).arg(&data).output().unwrap();
        let error = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{error}");
        assert!(error.contains(culprit) && error.contains("apt-get install"), "{error}");
    };
    for labels in [&[0, 0, 8, 1, 0, 0, 0, 1, 9][..], &[0, 0, 8, 1, 0, 0, 0, 2, 9, 10]] {
        write_gzip(&data.join(LABELS), labels);
        assert_refused("labels in");
    }
    let (path, whole) = (data.join(IMAGES), fs::read(data.join(IMAGES)).unwrap());
    for damaged in [&whole[..whole.len() / 2], b"not gzip", &fs::read(data.join(LABELS)).unwrap()] {
        fs::write(&path, damaged).unwrap();
        assert_refused(IMAGES);
    }
    write_gzip(&path, &[0; 1000]);
    assert_refused(IMAGES);
    fs::remove_file(&path).unwrap();
    assert_refused(IMAGES);
}

/// A new folder with the first `count` images of each part.
fn sample(name: &str, count: u32) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    for part in ["train", "t10k"] {
        for (kind, header_bytes, item_bytes) in [("images-idx3", 16, 784), ("labels-idx1", 8, 1)] {
            let name = format!("{part}-{kind}-ubyte.gz");
            let file = File::open(Path::new(DEBIAN_FOLDER).join(&name));
            let file = file.expect("run `apt-get install dataset-fashion-mnist`");
            let mut bytes = vec![0; header_bytes + count as usize * item_bytes];
            GzDecoder::new(file).read_exact(&mut bytes).unwrap();
            bytes[4..8].copy_from_slice(&count.to_be_bytes());
            write_gzip(&folder.join(name), &bytes);
        }
    }
    folder
}

fn write_gzip(path: &Path, bytes: &[u8]) {
    let mut encoder = GzEncoder::new(File::create(path).unwrap(), Compression::none());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap();
}

fn percent_right(command: &mut Command) -> f64 {
    let output = command.output().expect("put the oarlock command on the PATH");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report = String::from_utf8(output.stdout).unwrap();
    report.rsplit(' ').next().unwrap().trim_end_matches(['%', '\n']).parse().unwrap()
}

fn weights(folder: &Path, rank: usize) -> Vec<f32> {
    let path = folder.join(format!("rank{rank}.safetensors"));
    let tensors = safetensors::load(path, &Device::Cpu).unwrap();
    let values = |name| tensors[name].flatten_all().unwrap().to_vec1::<f32>().unwrap();
    ["hidden.weight", "hidden.bias", "output.weight", "output.bias"].map(values).concat()
}

// Pushes the rows of standard input through a stream, and writes its answers.
use std::ffi::{c_char, c_void};
use std::io::{Read, Write};

#[link(name = "model")]
extern "C" {
    fn model_features() -> i64;
    fn model_outputs() -> i64;
    fn model_open(opened: *mut *mut c_void, instruction_set: *const c_char) -> i64;
    fn model_close(model: *mut c_void);
    fn model_stream_open(model: *mut c_void) -> *mut c_void;
    fn model_stream_close(stream: *mut c_void);
    fn model_push(stream: *mut c_void, rows: *const u8, out: *mut u8, count: i64) -> i64;
}

fn main() {
    let mut input = vec![0u8]; // so that no row is aligned
    std::io::stdin().read_to_end(&mut input).unwrap();
    unsafe {
        let mut model = std::ptr::null_mut();
        assert_eq!(model_open(&mut model, std::ptr::null()), 0);
        let stream = model_stream_open(model);
        let mut out = vec![0u8; 4 * model_outputs() as usize];
        for row in input[1..].chunks_exact(4 * model_features() as usize) {
            if model_push(stream, row.as_ptr(), out.as_mut_ptr(), 1) == 0 {
                std::io::stdout().write_all(&out).unwrap();
            }
        }
        model_stream_close(stream);
        model_close(model);
    }
}

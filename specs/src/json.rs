//! Berth's own types as JSON.

use std::io::{self, Write};

/// JSON of one of Berth's own types, none of which can fail to serialize.
pub fn to_json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("Berth's own types serialize")
}

/// The same, to be placed in other JSON as it is.
pub fn raw_json(value: &impl serde::Serialize) -> Box<serde_json::value::RawValue> {
    serde_json::value::to_raw_value(value).expect("Berth's own types serialize")
}

/// How many bytes its JSON takes, found out without holding them.
pub fn json_size(value: &impl serde::Serialize) -> usize {
    struct Count(usize);
    impl Write for Count {
        fn write(&mut self, data: &[u8]) -> io::Result<usize> {
            self.0 += data.len();
            Ok(data.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut count = Count(0);
    serde_json::to_writer(&mut count, value).expect("Berth's own types serialize");
    count.0
}

//! An FSEvents stream, with all the declarations that it takes from Apple's frameworks.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{NonNull, null};

/// An event's flags, from `FSEvents.h`.
pub mod flag {
    /// Events were merged or dropped.
    pub const MUST_SCAN_SUBDIRS: u32 = 0x1;
    pub const MOUNT: u32 = 0x40;
    pub const UNMOUNT: u32 = 0x80;
    pub const ITEM_CREATED: u32 = 0x100;
    pub const ITEM_RENAMED: u32 = 0x800;
    pub const ITEM_IS_DIR: u32 = 0x2_0000;
    pub const ITEM_CLONED: u32 = 0x40_0000;
}

const SINCE_NOW: u64 = u64::MAX;
const CREATE_NO_DEFER: u32 = 0x2;
const CREATE_FILE_EVENTS: u32 = 0x10;
const LATENCY_SECONDS: f64 = 0.02;
const ENCODING_UTF8: u32 = 0x0800_0100;

type Object = *const c_void;
type Handler = Box<dyn Fn(&[u8], u32) + Send + Sync>;
type Callback = unsafe extern "C" fn(Object, *mut c_void, usize, *const *const c_char, *const u32, *const u64);

/// `FSEventStreamContext`.
#[repr(C)]
struct Context {
    version: isize,
    info: *mut c_void,
    retain: Option<unsafe extern "C" fn(*mut c_void) -> *mut c_void>,
    release: Option<unsafe extern "C" fn(*mut c_void)>,
    copy_description: Option<unsafe extern "C" fn(*mut c_void) -> Object>,
}

#[link(name = "CoreFoundation", kind = "framework")]
unsafe extern "C" {
    static kCFTypeArrayCallBacks: [usize; 5];
    fn CFArrayCreate(allocator: Object, values: *const Object, count: isize, callbacks: *const [usize; 5]) -> Object;
    fn CFStringCreateWithBytes(allocator: Object, bytes: *const u8, count: isize, encoding: u32, has_bom: u8)
    -> Object;
    fn CFRelease(object: Object);
}

#[link(name = "CoreServices", kind = "framework")]
unsafe extern "C" {
    fn FSEventStreamCreate(
        allocator: Object,
        callback: Callback,
        context: *const Context,
        paths: Object,
        since: u64,
        latency: f64,
        flags: u32,
    ) -> *mut c_void;
    fn FSEventStreamSetDispatchQueue(stream: *mut c_void, queue: Object);
    fn FSEventStreamStart(stream: *mut c_void) -> u8;
    fn FSEventStreamStop(stream: *mut c_void);
    fn FSEventStreamInvalidate(stream: *mut c_void);
    fn FSEventStreamRelease(stream: *mut c_void);
}

// These are in libSystem.
unsafe extern "C" {
    fn dispatch_queue_create(label: *const c_char, attributes: Object) -> Object;
    fn dispatch_release(queue: Object);
}

/// A Core Foundation object that we hold a reference to.
#[repr(transparent)]
struct Owned(Object);

impl Owned {
    fn new(object: Object) -> Option<Self> {
        if object.is_null() { None } else { Some(Self(object)) }
    }

    fn array_of(paths: &[&Path]) -> Option<Self> {
        let string = |path: &&Path| {
            let bytes = path.as_os_str().as_bytes();
            // SAFETY: the call copies that many bytes.
            Self::new(unsafe {
                CFStringCreateWithBytes(null(), bytes.as_ptr(), bytes.len() as isize, ENCODING_UTF8, 0)
            })
        };
        let strings = paths.iter().map(string).collect::<Option<Vec<_>>>()?;
        let callbacks = &raw const kCFTypeArrayCallBacks;
        // SAFETY: each element is a live object, to which the array takes a reference of its own.
        Self::new(unsafe { CFArrayCreate(null(), strings.as_ptr().cast(), strings.len() as isize, callbacks) })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: it is not null, and the reference is ours.
        unsafe { CFRelease(self.0) }
    }
}

pub struct Stream {
    stream: NonNull<c_void>,
    queue: Object,
    is_started: bool,
}

// SAFETY: a stream on a dispatch queue belongs to no thread, and only `drop` touches it.
unsafe impl Send for Stream {}

impl Stream {
    /// `handler` gets the path and the flags of each event at or beneath `roots`, on one of the system's threads.
    pub fn start(roots: &[&Path], handler: Handler) -> Option<Self> {
        let roots = Owned::array_of(roots)?;
        let info = Box::into_raw(Box::new(handler)).cast();
        let context = Context { version: 0, info, retain: None, release: Some(release), copy_description: None };
        let flags = CREATE_NO_DEFER | CREATE_FILE_EVENTS;
        // SAFETY: the stream copies the context and the paths, and keeps the handler until it calls `release`. A null
        // for the attributes makes a serial queue.
        unsafe {
            let stream = FSEventStreamCreate(null(), deliver, &context, roots.0, SINCE_NOW, LATENCY_SECONDS, flags);
            let stream = NonNull::new(stream)?;
            let queue = dispatch_queue_create(c"sbx.fsevents".as_ptr(), null());
            FSEventStreamSetDispatchQueue(stream.as_ptr(), queue);
            let is_started = FSEventStreamStart(stream.as_ptr()) != 0;
            Some(Self { stream, queue, is_started }).filter(|_| is_started)
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: both are ours, and this is the order that `FSEvents.h` asks for.
        unsafe {
            if self.is_started {
                FSEventStreamStop(self.stream.as_ptr());
            }
            FSEventStreamInvalidate(self.stream.as_ptr());
            FSEventStreamRelease(self.stream.as_ptr());
            dispatch_release(self.queue);
        }
    }
}

unsafe extern "C" fn deliver(
    _stream: Object,
    info: *mut c_void,
    count: usize,
    paths: *const *const c_char,
    flags: *const u32,
    _ids: *const u64,
) {
    for index in 0..count {
        // SAFETY: `info` is the stream's handler. Both arrays have `count` elements, and the paths are C strings, since
        // the stream was not asked for Core Foundation's types.
        unsafe { (*info.cast::<Handler>())(CStr::from_ptr(*paths.add(index)).to_bytes(), *flags.add(index)) }
    }
}

unsafe extern "C" fn release(info: *mut c_void) {
    // SAFETY: it is the box that `Stream::start` made, and the stream has no more use for it.
    drop(unsafe { Box::from_raw(info.cast::<Handler>()) });
}

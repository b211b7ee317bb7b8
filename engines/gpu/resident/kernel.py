# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, var-annotated, assignment"
"""The resident kernel: launched once, weights in registers, fed through pinned host memory.

Every mailbox word is 64 bits, a request number above 32 bits of payload, so a word says by itself whether it is
fresh and no fence or grid barrier is needed. Each word has one writer. docs/mailbox.md has the protocol.
"""

import triton
import triton.language as tl

from sparsegate.engines.cuda.arithmetic import activate, quantize

STOP = tl.constexpr(-1)  # in place of a request number
# Block 0 decides when an idle kernel leaves. A worker polls the L2 cache, a few times faster than the bus.
WORKER_PATIENCE = tl.constexpr(64)

# Thirty-two inputs ($6 to $13) times their sixteen kept weights ($1 to $4). Each `prmt` picks two bytes from each
# of two input words, at the positions in $5.
TWO_FOUR_PRODUCT = tl.constexpr(
    """{
    .reg .b32 selector, picked, sum;
    and.b32 selector, $5, 0x33333333;  or.b32 selector, selector, 0x44004400;
    prmt.b32 picked, $6, $7, selector;  dp4a.s32.s32 sum, $1, picked, 0;
    shr.u32 selector, selector, 16;
    prmt.b32 picked, $8, $9, selector;  dp4a.s32.s32 sum, $2, picked, sum;
    shr.u32 selector, $5, 2;
    and.b32 selector, selector, 0x33333333;  or.b32 selector, selector, 0x44004400;
    prmt.b32 picked, $10, $11, selector;  dp4a.s32.s32 sum, $3, picked, sum;
    shr.u32 selector, selector, 16;
    prmt.b32 picked, $12, $13, selector;  dp4a.s32.s32 $0, $4, picked, sum;
    }"""
)


@triton.jit
def _state(got, request):
    """Zero if every tag is `request`. Otherwise negative if either says STOP, which alone has the top bit set."""
    differences = ((got >> 32).to(tl.int32) ^ request).to(tl.uint32, bitcast=True)
    return tl.max(differences).to(tl.int32, bitcast=True)


@triton.jit
def wait(mail, box: tl.constexpr, request, patience, threads: tl.constexpr):
    """Spin until all the box's words carry `request`. If one says STOP, or `patience` polls pass, that becomes STOP.

    The polled tensor is never smaller than the block. Triton would replicate a smaller one across warps, and one
    replica can pass the check while another still holds the last request's words.
    """
    polled: tl.constexpr = max(box.size, threads)
    places = tl.arange(0, polled) % box.size
    if box.count < box.size:
        places = tl.where(places < box.count, places, 0)  # nobody writes the padding, and its weights are zero
    got = tl.load(mail + box.at + places, volatile=True)
    state = _state(got, request)
    while (state > 0) & (patience > 0):
        got = tl.load(mail + box.at + places, volatile=True)
        state = _state(got, request)
        patience -= 1
    payload = got.to(tl.int32)
    if polled > box.size:
        payload = tl.max(tl.reshape(payload, (polled // box.size, box.size)), 0)
    return payload, tl.where(state == 0, request, STOP)


@triton.jit
def post(mail, payload, request):
    words = (request.to(tl.int64) << 32) | payload.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.store(mail + tl.arange(0, payload.shape[0]), words, cache_modifier=".wt")


@triton.jit
def _floats(words):
    return words.to(tl.float32, bitcast=True)


@triton.jit
def _words(values, multiplier, quantizes: tl.constexpr):
    """Floats as the next layer takes them: as they are, or quantized and packed four to a word."""
    if quantizes:
        fours = tl.reshape(quantize(values * multiplier) & 255, (values.shape[0] // 4, 4))
        words = tl.sum(fours << (8 * tl.arange(0, 4))[None, :], 1)
    else:
        words = values.to(tl.int32, bitcast=True)
    return words


@triton.jit
def _tile(start, chunks: tl.constexpr, stage: tl.constexpr):
    words = tl.load(start + tl.arange(0, chunks * stage.rows * stage.span))
    return tl.reshape(words, (chunks, stage.rows, stage.span))


@triton.jit
def _load(weights, stage: tl.constexpr, block):
    """The block's tiles, then its scales, biases and multipliers. They stay in registers for the kernel's life."""
    start = weights + stage.at + block * stage.words
    rows = tl.arange(0, stage.rows)
    held = ()
    for tile in tl.static_range(tl.constexpr(stage.tiles)):
        held += (_tile(start + tile * stage.tile_words, stage.chunks, stage),)
    for vector in tl.static_range(3):
        held += (_floats(tl.load(start + stage.tiles * stage.tile_words + vector * stage.rows + rows)),)
    return held


@triton.jit
def _beside_weights(x, weights, stage: tl.constexpr):
    """`x` as (chunks, rows, span), in the same threads as the weights that it meets.

    Triton lays a product out like the latest load that feeds it. That would be the poll, which gives every thread
    every row, and so every scale and bias to hold. This later load has the weights' layout. Its value is unused,
    and the assembler drops it. Its address differs between layers, or Triton would merge it with an earlier one.
    """
    operands = (tl.reshape(x, (stage.chunks, 1, stage.span)), _tile(weights + stage.at, 1, stage))
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", operands, tl.int32, True, 1)


@triton.jit
def _two_four_products(held, x, weights, stage: tl.constexpr):
    even, odd = tl.split(tl.reshape(x, (stage.chunks * stage.span, 2, 2, 2)))
    x04, x26 = tl.split(even)
    x15, x37 = tl.split(odd)
    x0, x4 = tl.split(x04)
    x1, x5 = tl.split(x15)
    x2, x6 = tl.split(x26)
    x3, x7 = tl.split(x37)
    eighths = (x0, x1, x2, x3, x4, x5, x6, x7)
    operands = (held[0], held[1], held[2], held[3], held[4])
    for index in tl.static_range(8):
        operands += (_beside_weights(eighths[index], weights, stage),)
    return tl.inline_asm_elementwise(TWO_FOUR_PRODUCT, "=r,r,r,r,r,r,r,r,r,r,r,r,r,r", operands, tl.int32, True, 1)


@triton.jit
def _layer(held, x, weights, stage: tl.constexpr):
    if stage.tiles > 1:
        products = _two_four_products(held, x, weights, stage)
    elif stage.int8:
        operands = (held[0], _beside_weights(x, weights, stage))
        products = tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, 0;", "=r,r,r", operands, tl.int32, True, 1)
    else:
        products = _floats(held[0]) * _floats(_beside_weights(x, weights, stage))
    sums = tl.sum(tl.sum(products, 0), 1).to(tl.float32)
    if stage.int8:
        sums *= held[stage.tiles]
    y = activate(sums + held[stage.tiles + 1], tl.constexpr(stage.activation), stage.alpha)
    return _words(y, held[stage.tiles + 2], stage.quantizes)


@triton.jit
def _vector_work(words, skip, weights, work: tl.constexpr):
    """Returns a layer's input, and the vector that a skip connection carries on. The registers are for the weights,
    so these few terms come from the cache."""
    if len(work.kinds) > 0:
        x, places = _floats(words), tl.arange(0, work.size)
        terms = weights + work.at + places
        for index in tl.static_range(len(work.kinds)):
            if work.kinds[index] == "keep":
                skip = x
            elif work.kinds[index] == "add":
                x += skip
            elif work.kinds[index] == "affine":
                scale = terms + (1 + 2 * index) * work.size
                x = x * _floats(tl.load(scale)) + _floats(tl.load(scale + work.size))
            elif work.kinds[index] == "layer_norm":
                real = places < work.count
                x = tl.where(real, x - tl.sum(tl.where(real, x, 0.0)) / work.count, 0.0)
                x *= tl.rsqrt(tl.sum(x * x) / work.count + work.alphas[index])
            else:
                x = activate(x, tl.constexpr(work.kinds[index]), tl.constexpr(work.alphas[index]))
        words = _words(x, _floats(tl.load(terms)), work.quantizes)
    return words, skip


@triton.jit
def _normalize(words, plan: tl.constexpr):
    if plan.last != "identity":
        y = tl.where(tl.arange(0, plan.outbox.size) < plan.outbox.count, _floats(words), float("-inf"))
        y -= tl.max(y)
        total = tl.sum(tl.exp(y))
        y = tl.exp(y) / total if plan.last == "softmax" else y - tl.log(total)
        words = y.to(tl.int32, bitcast=True)
    return words


@triton.jit
def _front(inbox, outbox, mail, weights, patience, plan: tl.constexpr):
    multiplier = _floats(tl.load(weights + tl.arange(0, plan.inbox.size)))
    held = ()
    for index in tl.static_range(len(plan.local)):
        held += (_load(weights, tl.constexpr(plan.local[index]), 0),)
    request = tl.full((), 1, tl.int32)
    while request != STOP:
        features, request = wait(inbox, tl.constexpr(plan.inbox), request, patience, plan.threads)
        x = _words(_floats(features), multiplier, plan.quantizes)
        skip = tl.zeros((1,), tl.float32)
        if len(plan.spread) > 0:
            post(mail, x, request)
            for index in tl.static_range(len(plan.spread)):
                if plan.front_follows and len(plan.between[index].kinds) > 0:
                    x, request = wait(mail, tl.constexpr(plan.boxes[index]), request, patience, plan.threads)
                    x, skip = _vector_work(x, skip, weights, tl.constexpr(plan.between[index]))
            x, request = wait(mail, tl.constexpr(plan.boxes[len(plan.spread)]), request, patience, plan.threads)
        for index in tl.static_range(len(plan.local)):
            x, skip = _vector_work(x, skip, weights, tl.constexpr(plan.between[len(plan.spread) + index]))
            x = _layer(held[index], x, weights, tl.constexpr(plan.local[index]))
        x, skip = _vector_work(x, skip, weights, tl.constexpr(plan.between[len(plan.between) - 1]))
        post(outbox, _normalize(x, plan), request)
        request = tl.where(request == STOP, STOP, request + 1)
    if len(plan.spread) > 0:
        _farewell(mail, plan.boxes[0].size, request)


@triton.jit
def _work(mail, weights, worker, patience, plan: tl.constexpr):
    held = ()
    for index in tl.static_range(len(plan.spread)):
        held += (_load(weights, tl.constexpr(plan.spread[index]), worker % plan.spread[index].blocks),)
    request = tl.full((), 1, tl.int32)
    while request != STOP:
        skip = tl.zeros((1,), tl.float32)
        for index in tl.static_range(len(plan.spread)):
            # A narrow layer needs few workers. The others may read its input only if they work on a later layer:
            # otherwise no answer waits for them, and it could be overwritten under them.
            if len(plan.between[index].kinds) > 0:
                skip, request = _work_after_steps(
                    held[index], mail, weights, worker, skip, request, patience, plan, index
                )
            elif worker < plan.spread[index].blocks:
                x, request = wait(mail, tl.constexpr(plan.boxes[index]), request, patience, plan.threads)
                post(
                    _share(mail, worker, plan, index),
                    _layer(held[index], x, weights, tl.constexpr(plan.spread[index])),
                    request,
                )
        request = tl.where(request == STOP, STOP, request + 1)
    for index in tl.static_range(len(plan.spread)):
        if worker < plan.spread[index].blocks:
            _farewell(_share(mail, worker, plan, index), plan.spread[index].words_out, request)


@triton.jit
def _work_after_steps(held, mail, weights, worker, skip, request, patience, plan: tl.constexpr, index: tl.constexpr):
    size: tl.constexpr = plan.boxes[index].size  # Triton 3.6 and 3.7 take no plain integer in a shape
    words = tl.zeros((size,), tl.int32)
    if worker < plan.readers[index]:
        words, request = wait(mail, tl.constexpr(plan.boxes[index]), request, patience, plan.threads)
    x, skip = _vector_work(words, skip, weights, tl.constexpr(plan.between[index]))
    if worker < plan.spread[index].blocks:
        post(_share(mail, worker, plan, index), _layer(held, x, weights, tl.constexpr(plan.spread[index])), request)
    return skip, request


@triton.jit
def _share(mail, worker, plan: tl.constexpr, index: tl.constexpr):
    return mail + plan.boxes[index + 1].at + worker * plan.spread[index].words_out


@triton.jit
def _farewell(mail, count: tl.constexpr, stop):
    """A block that leaves marks every word that it writes, so that nobody goes on waiting for it."""
    tl.debug_barrier()  # another of the block's threads may have written the same word last
    post(mail, tl.zeros((count,), tl.int32), stop)


@triton.jit
def serve(inbox, outbox, mail, weights, patience, plan: tl.constexpr):
    patience = tl.minimum(patience, 2**31 // WORKER_PATIENCE - 1).to(tl.int32)
    if tl.program_id(0) == 0:
        _front(inbox, outbox, mail, weights, patience, plan)
    elif len(plan.spread) > 0:
        _work(mail, weights, tl.program_id(0) - 1, patience * WORKER_PATIENCE, plan)

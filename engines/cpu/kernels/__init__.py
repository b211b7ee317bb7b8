"""What each kind of layer computes, written as LLVM IR for shapes that are known when it is compiled."""

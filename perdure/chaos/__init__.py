"""`perdure chaos`: drives runs through a throwaway installation while killing its processes, then checks the
promises from the receiving side. Everything it starts or calls is on loopback, and it ends by itself."""

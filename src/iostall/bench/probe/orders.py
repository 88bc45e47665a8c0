class ProbeOrders:
    def __init__(self, *a):
        pass

    def orders(self):
        return []
